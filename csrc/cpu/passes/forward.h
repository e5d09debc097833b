// One thread's forward time loop.
#pragma once

#include "cpu/passes/worker.h"

namespace fused_rnn::cpu {

class ForwardWorker : private Worker {
 public:
  ForwardWorker(const Job& job, Arena& arena, int thread, const ForwardWorker* leader);

  // May be called again with other inputs. Weights that stay in place are not packed again.
  void run();

  // Steps [begin, end) of a layer with one direction and one block, going on from the previous call.
  void run_window(int64_t begin, int64_t end);

  // Recomputes steps [begin, end) of one block from the checkpoint at `begin`, into consecutive records.
  void replay(int direction, int64_t first_row, int64_t begin, int64_t end, const Block& records);

 private:
  // A product's left operand, to which each slice contributes its units. The halves alternate, so that
  // nobody overwrites what a slower thread is still reading.
  struct Exchange {
    Block halves[2];
    bool turn = false;
  };
  Exchange make_exchange(Arena& arena, int64_t width, const Exchange* shared) const;
  Block publish(Exchange& exchange, const Block& values, Range range, const Rows& mask, int64_t rows) const;

  void bind(int direction);
  void load_initial_states() const;
  void copy_checkpoint(int64_t t, bool restore) const;
  void run_block(int64_t begin, int64_t end);
  void run_steps(int64_t begin, int64_t end, const Block& replayed);
  int64_t hoist_chunk(int64_t begin, int64_t limit);
  void list_next_rows(int64_t step, const char** list) const;
  const Lookahead* look_ahead(int64_t step, int64_t rows);
  void claim_results(int64_t t, int64_t rows, const Block& records) const;
  void advance(int64_t step, int64_t rows, const Block& a, const Block& records);
  void run_second_stage(int64_t rows, const Block& records, bool backwards);

  const char* product_bias(Weight which, int gate = 0) const;

  Matrix input_weights_, recurrent_weights_, link_weights_, projection_weights_;
  const char** x_rows_ = nullptr;  // a chunk's inputs, where the product can read them in place
  Block x_, a_;                    // a copy of them otherwise, and their products
  Block states_[kMostStates], e_;
  Block fresh_[kMostStates];  // before zoneout; the states themselves without it
  Block linked_;
  Stage stage_;  // a step changes only what moves with time
  Exchange h_exchange_, link_exchange_, projection_exchange_;
  Timeline output_;
  Rows h_mask_;
  Lookahead lookahead_;
};

}  // namespace fused_rnn::cpu
