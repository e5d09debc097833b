#include "cpu/simd/integer_tables.h"

namespace fused_rnn::cpu {

const IntegerKernels* avx512_vnni_integers(Precision precision) { return integer_kernels(precision); }

}  // namespace fused_rnn::cpu
