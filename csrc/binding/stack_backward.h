// The backward op on a validated Stack. Free of torch.
#pragma once

#include <vector>

#include "binding/stack.h"

namespace fused_rnn::binding {

constexpr int64_t kSavedAlignment = 16;

class StackBackward {
 public:
  // Checks the rest of the op's arguments, and allocates the gradients as Stack::allocate does the results.
  template <class Allocate>
  StackBackward(const Stack& stack, const Array& saved, int64_t record_bytes, const Results& given,
                std::span<const int64_t> needs, Allocate allocate)
      : stack_(stack), saved_(saved.data), record_bytes_(record_bytes), given_(given) {
    const Arguments& arguments = stack.arguments();
    const char* names[] = {"d_output", "d_h_n", "d_c_n", "d_h_states", "d_c_states"};
    for (int result = 0; result < kResultCount; ++result) {
      stack.expect_result(given.arrays[result], names[result], Result(result));
    }
    if (!saved) fail("saved must be the bytes that forward returned");
    expect(saved, "saved", Shape{stack.saved_bytes(record_bytes)}, Element::byte, arguments.input.device);

    wanted_.reserve(kFirstWeight + arguments.weights.size());
    wanted_.insert(wanted_.end(), {arguments.input, arguments.h0, arguments.c0});
    wanted_.insert(wanted_.end(), arguments.weights.begin(), arguments.weights.end());
    if (needs.size() != wanted_.size())
      fail("needs must have ", wanted_.size(), " entries, but has ", needs.size());
    for (size_t i = 0; i < wanted_.size(); ++i) {
      if (needs[i] && !wanted_[i]) fail("an absent initial state has no gradient");
      const Element element = i < kFirstWeight ? wanted_[i].element : Element(real_of(stack.spec().dtype));
      wanted_[i] = needs[i] ? allocate(wanted_[i].sizes, element, true) : Array{};
    }

    const int64_t first_wanted = std::ranges::find_if(wanted_, &Array::present) - wanted_.begin();
    lowest_ = std::max<int64_t>(first_wanted - kFirstWeight, 0) / stack.weights_per_layer();
    for (int64_t index = std::max(lowest_ + 1, stack.layers() - 2); index < stack.layers(); ++index) {
      between_[index % 2] = allocate(stack.shape_of(kOutput), arguments.input.element, false).data;
    }
  }

  // Calls run(layer, gradients) for each layer, from the top. The batch must not be empty.
  template <class Run>
  void run(Run run) const {
    View d_above = given_.arrays[kOutput].over_time();
    for (int64_t index = stack_.layers() - 1; index >= lowest_; --index) {
      const View input = index == 0 ? stack_.arguments().input.over_time()
                                    : stack_.saved_output(index - 1, saved_, record_bytes_);
      LayerGradients gradients;
      if (index == 0) gradients.input = wanted_[kInput].over_time();
      if (index > lowest_) gradients.input = stack_.as_output(between_[index % 2]);
      for (int direction = 0; direction < stack_.spec().directions; ++direction) {
        DirectionGradients& own = gradients.directions[direction];
        stack_.place_results(own, index, direction, d_above, given_);
        own.h0 = stack_.state(wanted_[kH0], index, direction);
        own.c0 = stack_.state(wanted_[kC0], index, direction);
      }
      stack_.for_weights(index, [&](int direction, int which, int64_t position) {
        gradients.directions[direction].weights[which] = wanted_[kFirstWeight + position].data;
      });
      run(stack_.layer(index, input, saved_, record_bytes_), gradients);
      d_above = gradients.input;
    }
  }

 private:
  enum Position : int { kInput, kH0, kC0, kFirstWeight };  // in `needs`

  const Stack& stack_;
  void* const saved_;
  const int64_t record_bytes_;
  const Results given_;
  std::vector<Array> wanted_;
  int64_t lowest_;         // the layers below this one have no wanted gradient
  void* between_[2] = {};  // the gradients between layers, in turn
};

}  // namespace fused_rnn::binding
