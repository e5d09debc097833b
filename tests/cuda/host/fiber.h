// A stack that can be left and resumed. ucontext makes a system call at each switch, so it is used
// only to get onto the stack once.
#pragma once

#include <ucontext.h>

#include <memory>

namespace fused_rnn::cuda::host {

class Fiber {
 public:
  // `body` must never return.
  void resume(void (*body)()) {
    if (__builtin_setjmp(scheduler_)) return;
    if (stack_) jump(own_);
    start(body);
  }

  void suspend() {
    if (!__builtin_setjmp(own_)) jump(scheduler_);
  }

 private:
  static constexpr size_t kStackBytes = 64 << 10;

  [[noreturn]] __attribute__((noinline)) static void jump(void** to) { __builtin_longjmp(to, 1); }

  __attribute__((noinline)) void start(void (*body)()) {
    stack_.reset(new char[kStackBytes]);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {.ss_sp = stack_.get(), .ss_flags = 0, .ss_size = kStackBytes};
    context.uc_link = nullptr;
    makecontext(&context, body, 0);
    setcontext(&context);
  }

  static inline void* scheduler_[5];
  void* own_[5];
  std::unique_ptr<char[]> stack_;
};

}  // namespace fused_rnn::cuda::host
