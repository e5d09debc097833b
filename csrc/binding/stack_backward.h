// The backward op on a validated Stack. Free of torch.
#pragma once

#include "binding/stack.h"

namespace fused_rnn::binding {

// A saved-tensor hook may hand the bytes back at any address.
inline bool is_aligned(const Array& saved) { return reinterpret_cast<uintptr_t>(saved.data) % 16 == 0; }

class StackBackward {
 public:
  // Checks the rest of the op's arguments, and allocates the gradients as Stack::allocate does the results.
  // With `like_weights` they depart from the op's schema where that spares autograd a copy.
  template <class Allocate>
  StackBackward(const Stack& stack, const Array& saved, Results& given, std::span<const int64_t> needs,
                Allocate allocate, bool like_weights = false)
      : stack_(stack),
        saved_(saved.data),
        given_(given),
        like_weights_(like_weights && !stack.has(kByRow)),
        // Over one step, casting a matrix's gradient takes longer than computing it.
        narrow_matrices_(like_weights_ && stack.sequence_.steps == 1 &&
                         stack.arguments_.weights[0].element_bytes() == 2) {
    if (stack.arguments_.weights[0].is_packed) fail("packed weights serve only inference");
    if (stack.has(kByRow) && stack.is_cuda_) fail("only the CPU's kernels give gradients by row");
    for (int result = 0; result < kResultCount; ++result) {
      stack.axes_.to_kernels(given.arrays[result], result == kOutput);
      stack.expect_result(given.arrays[result], "a result's gradient", result);
    }
    check_saved(saved);

    const Arguments& arguments = stack.arguments_;
    const size_t count = kFirstWeight + arguments.weights.size();
    if (needs.size() != count) fail("needs must have ", count, " entries, but has ", needs.size());
    weights_.resize(arguments.weights.size());
    for (size_t i = 0; i < kFirstWeight; ++i) {
      if (!needs[i]) continue;
      const Array& operand = i == kInput ? arguments.input : arguments.initial[i - kInitial];
      if (!operand) fail("an absent initial state has no gradient");
      wanted_[i] = stack.dense(operand.shape, operand.element);
      wanted_[i].data = allocate(stack.axes_.for_caller(wanted_[i], i == kInput), true);
    }
    for (size_t i = 0; i < weights_.size(); ++i) {
      if (!needs[kFirstWeight + i]) continue;
      const Array& weight = arguments.weights[i];
      const bool is_narrow = narrow_matrices_ && weight.dim() == 2;
      Array gradient = stack.dense(shape_of_gradient(weight),
                                   is_narrow ? weight.element : Element(real_of(stack.spec().dtype)));
      if (like_weights_ && weight.transposed())
        gradient.strides[0] = 1, gradient.strides[1] = weight.shape[0];
      gradient.is_by_row = stack.has(kByRow);
      weights_[i] = allocate(gradient, true);
    }

    const int64_t first_needed = std::ranges::find_if(needs, std::identity()) - needs.begin();
    lowest_ = std::max<int64_t>(first_needed - kFirstWeight, 0) / stack.weights_per_layer();
    for (int64_t index = std::max(lowest_ + 1, stack.layers() - 2); index < stack.layers(); ++index)
      between_[index % 2] = allocate(stack.dense_output(), false);
  }

  // Calls run(layer, gradients) for each layer, from the top. The batch must not be empty.
  template <class Run>
  void run(Run run) const {
    View d_above = given_.arrays[kOutput].over_time();
    for (int64_t index = stack_.layers() - 1; index >= lowest_; --index) {
      LayerGradients gradients{
          .like_weights = like_weights_, .narrow_matrices = narrow_matrices_, .by_row = stack_.has(kByRow)};
      if (index == 0) gradients.input = wanted_[kInput].over_time();
      if (index > lowest_) gradients.input = stack_.as_output(between_[index % 2]);
      for (int direction = 0; direction < stack_.spec().directions; ++direction) {
        DirectionGradients& own = gradients.directions[direction];
        stack_.place_results(own, index, direction, d_above, given_);
        for (int s = 0; s < kMostStates; ++s)
          own.initial[s] = stack_.state(wanted_[kInitial + s], index, direction);
      }
      stack_.for_weights(index, [&](int direction, int which, int64_t position) {
        gradients.directions[direction].weights[which] = weights_[position];
      });
      run(stack_.layer(index, saved_), gradients);
      d_above = gradients.input;
    }
  }

 private:
  enum Position : int { kInput, kInitial, kFirstWeight = kInitial + kMostStates };  // in `needs`

  Shape shape_of_gradient(const Array& weight) const {
    if (!stack_.has(kByRow)) return weight.shape;
    const int64_t batch = stack_.sequence_.batch;
    return weight.dim() == 2 ? Shape{batch, weight.shape[0], weight.shape[1]} : Shape{batch, weight.shape[0]};
  }

  void check_saved(const Array& saved) const {
    const char* const name = "saved (forward's bytes, which saved-tensor hooks must not change)";
    if (!saved) fail(name, " is missing");
    expect(saved, name, {stack_.saved_bytes()}, Element::byte, stack_.arguments_.input.device);
    const char* seal = static_cast<const char*>(saved.data) + saved.shape[0] - sizeof kSeal;
    if (saved.device == kHost && !std::equal(kSeal, kSeal + sizeof kSeal, seal))
      fail(name, " has been changed");
  }

  const Stack& stack_;
  void* const saved_;
  const Results& given_;
  const bool like_weights_, narrow_matrices_;
  Array wanted_[kFirstWeight];
  std::vector<void*> weights_;  // their gradients, where wanted
  int64_t lowest_;              // the layers below this one have no wanted gradient
  void* between_[2] = {};       // the gradients between layers, in turn
};

}  // namespace fused_rnn::binding
