// One thread's backward pass. The time loop (backward.cpp) yields the gates' adjoints for a chunk of steps;
// large products then turn them into the gradients of the input and the weights (chunk_gradients.cpp).
#pragma once

#include "cpu/passes/forward.h"

namespace fused_rnn::cpu {

class BackwardWorker : private Worker {
 public:
  // Where one team's gradients for one direction go. Teams that would collide get buffers of their own.
  struct Targets {
    View input;
    bool adds_to_input;
    void* weights[kWeightCount];
    bool narrow_matrices;  // in the layer's dtype, which takes a pass with a single chunk
  };

  // `targets` is indexed by row team, then direction.
  BackwardWorker(const Job& job, Arena& arena, int thread, const BackwardWorker* leader,
                 const LayerGradients& gradients, const Targets* targets);

  void run();

 private:
  struct Chunk {
    int64_t begin, end;
    int64_t tokens;
    int64_t first_record;  // among the replayed ones
  };

  void bind(int direction);
  void run_block();
  Chunk chunk_before(int64_t end, int64_t floor, int64_t stride) const;
  Block records_at(int64_t t, int64_t replayed_token) const;
  void retreat(int64_t step, int64_t rows, int64_t token, const Block& records);
  void retreat_first_stage(const Stage& u, const Stage& d, int64_t rows) const;
  void retreat_second_stage(const Stage& u, Stage& d, int64_t rows, int64_t token, const Block& records);
  void publish_gates(const Stage& d, int64_t rows, int64_t token, const Block& records);
  void publish_gates(const Block& chunk, const Block& own, int begin, int end, int64_t rows) const;
  const Lookahead* look_ahead(int64_t step, int64_t rows);
  void retreat_through_recurrence(int64_t step, int64_t rows, int64_t token);

  void allocate_chunk_buffers(Arena& arena);
  void finish_chunk(const Chunk& chunk);
  void write_input_gradient(const Chunk& chunk);
  template <class Source>
  void gather_operand(const Chunk& chunk, int64_t first_step, int64_t width, const Rows& mask, Source source);
  void add_matrix_gradient(Weight which, int64_t first_row, int64_t rows, const Block& adjoints);
  int64_t find_tokens_of(int64_t row) const;
  void add_product(Weight which, int64_t block_row, Range own, const Block& adjoints, const Block& operand,
                   int64_t tokens);
  void add_vector_gradients(int64_t row);
  Block gradient_of(int which, int64_t row, int64_t length, DType dtype) const;
  int64_t rows_apart() const { return gradients_.by_row ? rows_ : 1; }
  void clear_sums() const;

  const LayerGradients& gradients_;
  const Targets* const team_targets_;
  const DirectionGradients* given_ = nullptr;
  const Targets* targets_ = nullptr;
  bool first_chunk_ = true;  // which assigns the weights' gradients, where later ones add

  ForwardWorker* replayer_ = nullptr;
  int64_t replay_steps_;
  Block replayed_;  // shared

  Matrix recurrent_weights_, link_weights_, projection_weights_;
  Block d_states_[kMostStates], d_zoned_[kMostStates];  // the latter passes the cell by, under zoneout
  Block d_unprojected_, d_link_, d_masked_;
  Block d_a_, d_e_, d_projected_;  // shared operands, with a row for each token of the chunk
  Block own_d_a_, own_d_e_;        // this slice as reals, where those cannot take it directly
  // What has yet to be added to the vectors' gradients. Their rows coincide unless those are by row.
  Block sums_[kWeightCount];
  Stage stage_, adjoint_;  // a step changes only what moves with time
  Lookahead lookahead_;
  Timeline d_input_, d_output_, d_history_[kMostStates];
  Rows h_mask_;

  Range inputs_;  // this slice of I
  Matrix input_weights_, operand_matrix_;
  Block d_x_, operand_rows_, gradient_strip_;
  int64_t operand_tokens_ = 0, operand_width_ = 0;
  Range operand_steps_;
  // By row: where one row's tokens lie among the operand's, and those tokens brought together.
  int64_t* row_tokens_ = nullptr;
  Block row_adjoints_, row_operand_;
  char* adjoint_panel_ = nullptr;
  const Int16Gradient* int16_gradient_ = nullptr;
};

}  // namespace fused_rnn::cpu
