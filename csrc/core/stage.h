// The contract between cells and schedules.
//
// A step is one or two stages. In each, the schedule does one cross-lane operation and the cell does
// lane-local maths on a Unit. V is the lane type: a SIMD vector on the CPU, a scalar on CUDA.
//
//   schedule   a = W_ih x + b_ih, and e = W_hh h + b_hh over the first `first_gates` gates
//   first      a, e, h, c, peephole -> kept[0, first_kept), next_c, and next_h or link
//   schedule   link -> linked, as `Link` says
//   second     a, linked, kept, h -> kept[first_kept, kept), next_h
//   schedule   next_h = W_hr next_h, if the layer has a projection
//
// The backward pass runs the chain in reverse. `u` holds h, c, peephole and kept; `d` holds adjoints.
//
//   second_backward   d.next_h -> d.linked
//   schedule          d.linked -> d.link
//   first_backward    d.next_h, d.next_c, d.link -> every d.a, d.e, d.h, d.c, d.peephole
//
// Layer norm of a and e, and all of core/sequence.h, wrap the chain without the cell's knowledge.
#pragma once

#include "core/macros.h"

namespace fused_rnn {

enum class Link : int {
  none,       // one stage
  product,    // linked = W_hh link + b_hh over the remaining gate; recurrent dropout masks link as it does h
  normalize,  // linked = LN(link) * gain_c + shift_c
};

struct CellTraits {
  int gates, first_gates;
  int kept, first_kept;  // values per unit that the backward pass needs, besides h and c
  Link link = Link::none;
  int states = 1;  // h, or h and c
  bool has_peephole = false;
  bool reads_h = false;     // h reaches next_h outside W_hh, so d.h is written
  bool separate_e = false;  // d.e differs from d.a, so it is written too
  bool takes_norm = false;  // a layer may normalise its a and e
};

template <class V>
struct Unit {
  V a[4], e[4];
  V h, c;  // the state that enters the step
  V peephole[3];
  V link, linked;
  V kept[5];
  V next_h, next_c;
};

// Each backend specialises this for its lane types, with static sigmoid(V) and tanh(V).
template <class V>
struct Activation;

// The activations' slopes, from their results.
template <class V>
FUSED_INLINE V sigmoid_slope(V y) {
  return y * (1 - y);
}
template <class V>
FUSED_INLINE V tanh_slope(V y) {
  return 1 - y * y;
}

}  // namespace fused_rnn
