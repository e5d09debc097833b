// Runs a user's cell on the layers' planner, thread teams and products.
#pragma once

#include "core/program.h"

namespace fused_rnn::cpu {

// `pool_size` is torch's number of threads.
void run_program(const program::Program& program, int pool_size);

}  // namespace fused_rnn::cpu
