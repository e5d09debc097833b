// The native half of fused_rnn.Stream.
#pragma once

#include "binding/direct.h"
#include "cpu/prepared_stack.h"

namespace fused_rnn::binding {

class Stream {
 public:
  // The weights, and the (L, B, size) state that calls update in place, are the caller's private copies.
  // The state's dtype is the frames'.
  Stream(const py::tuple& weights, int64_t cell, int64_t flags, double zoneout, const py::object& h,
         const py::object& c);

  // The output for a frame or a chunk. None, with nothing changed, unless it is a plain array that fits.
  py::object call(py::handle input);

 private:
  Buffers buffers_for(void* output, void* spare) const;
  void run_chunk(const Array& chunk, const Buffers& buffers, int threads) const;

  const py::tuple tensors_;
  std::vector<Array> weights_;
  Arguments arguments_;
  Spec spec_;
  int64_t batch_, layers_;
  cpu::Arena arena_;
  std::deque<cpu::PreparedStack> prepared_;  // for frames, and for short chunks
  bool running_ = false;                     // guarded by the GIL
};

}  // namespace fused_rnn::binding
