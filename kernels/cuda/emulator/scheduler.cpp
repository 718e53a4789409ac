// Runs a grid on the calling thread, one block at a time, with a fiber for each CUDA thread.
//
// This is C++ so that it is optimized even in a debug build. It is compiled once per process.

using Word = unsigned long long;

// Saves the callee-saved registers on this stack and resumes the one at `resume`. The first
// argument stays in its register, which is how a new fiber receives it.
extern "C" __attribute__((visibility("hidden"))) void emulator_switch(emulator::Scheduler*,
                                                                      Word** save, Word* resume);

#if defined(__x86_64__)
// Six registers, the address to resume at, and the return address that a function expects.
constexpr int FRAME_WORDS = 8, RESUME_WORD = 6;
asm(R"(
  .pushsection .text
emulator_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rsi)
  mov %rdx, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");
#elif defined(__aarch64__)
// x19 to x30, then d8 to d15.
constexpr int FRAME_WORDS = 20, RESUME_WORD = 11;
asm(R"(
  .pushsection .text
  .balign 4
emulator_switch:
  sub sp, sp, #160
  stp x19, x20, [sp, #0];  stp x21, x22, [sp, #16];  stp x23, x24, [sp, #32]
  stp x25, x26, [sp, #48]; stp x27, x28, [sp, #64];  stp x29, x30, [sp, #80]
  stp d8, d9, [sp, #96];   stp d10, d11, [sp, #112]
  stp d12, d13, [sp, #128]; stp d14, d15, [sp, #144]
  mov x9, sp
  str x9, [x1]
  mov sp, x2
  ldp x19, x20, [sp, #0];  ldp x21, x22, [sp, #16];  ldp x23, x24, [sp, #32]
  ldp x25, x26, [sp, #48]; ldp x27, x28, [sp, #64];  ldp x29, x30, [sp, #80]
  ldp d8, d9, [sp, #96];   ldp d10, d11, [sp, #112]
  ldp d12, d13, [sp, #128]; ldp d14, d15, [sp, #144]
  add sp, sp, #160
  ret
  .popsection
)");
#else
#error "the emulator runs on x86-64 and aarch64 only"
#endif

namespace emulator {

constexpr unsigned WARP_SIZE = 32, WARP_COUNT = 8, BLOCK_SIZE = WARP_SIZE * WARP_COUNT;
constexpr unsigned MAX_ARGUMENTS = 480;

// A block that executes more atomics and fences than this is assumed to be livelocked.
constexpr Word MAX_PREEMPTION_POINTS = 1ull << 28;

// Mirrored in scheduler.rs.
struct Launch {
  Module* module;
  void* kernel;
  const Word* arguments;
  Word argument_count;
  char* const* stack_tops;
  Word block_count;
  Word seed;
};
static_assert(sizeof(Launch) == 56);
static_assert(__builtin_offsetof(Launch, module) == 0);
static_assert(__builtin_offsetof(Launch, kernel) == 8);
static_assert(__builtin_offsetof(Launch, arguments) == 16);
static_assert(__builtin_offsetof(Launch, argument_count) == 24);
static_assert(__builtin_offsetof(Launch, stack_tops) == 32);
static_assert(__builtin_offsetof(Launch, block_count) == 40);
static_assert(__builtin_offsetof(Launch, seed) == 48);

// The state of a warp. Each mask has one bit per lane.
struct Warp {
  unsigned live_mask, runnable_mask, waiting_mask, vote_mask, ballot;
  WarpOperation operation;
  // Double-buffered, because a lane may submit its next value before another has read the previous
  // one.
  Word submitted_values[WARP_SIZE], published_values[WARP_SIZE];
};

template <unsigned COUNT>
struct Words {
  Word at[COUNT];
};

struct Scheduler {
  Launch launch;
  Words<MAX_ARGUMENTS> arguments;
  Warp warps[WARP_COUNT];
  Word* saved_stack_pointers[BLOCK_SIZE];
  Word* host_stack_pointer;
  unsigned thread, live_thread_count, barrier_arrival_count, first_lane;
  Word preemption_point_count;
  const char* failure;

  // SplitMix64.
  Word next_random() {
    Word x = launch.seed += 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
  }

  Warp& get_warp() { return warps[thread / WARP_SIZE]; }
  unsigned get_lane_bit() { return 1u << thread % WARP_SIZE; }

  void return_to_host(const char* reason) {
    failure = reason;
    emulator_switch(this, &saved_stack_pointers[thread], host_stack_pointer);
  }

  // Makes a runnable lane of warp `warp_index` the current thread.
  void select_lane(unsigned warp_index) {
    unsigned runnable_mask = warps[warp_index].runnable_mask;
    unsigned later_lanes = runnable_mask >> first_lane << first_lane;
    thread = warp_index * WARP_SIZE + __builtin_ctz(later_lanes ? later_lanes : runnable_mask);
    launch.module->thread.x = thread;
  }

  void select_random_thread() {
    Word random_bits = next_random();
    first_lane = random_bits / WARP_COUNT % WARP_SIZE;
    for (unsigned i = 0; i < WARP_COUNT; i++) {
      unsigned warp_index = (random_bits + i) % WARP_COUNT;
      if (warps[warp_index].runnable_mask) return select_lane(warp_index);
    }
    return_to_host(
        "deadlock: some lanes of a warp wait in __syncthreads and others in a warp operation");
  }

  void switch_thread(bool leave_warp) {
    unsigned previous = thread;
    if (leave_warp || !get_warp().runnable_mask) {
      select_random_thread();
    } else {
      select_lane(thread / WARP_SIZE);
    }
    if (thread == previous) return;
    emulator_switch(this, &saved_stack_pointers[previous], saved_stack_pointers[thread]);
  }

  // Suspends the current thread, and resumes the threads for which it was the last to arrive.
  void suspend_thread() {
    Warp& warp = get_warp();
    warp.runnable_mask &= ~get_lane_bit();
    bool is_warp_ready = warp.waiting_mask && warp.waiting_mask == warp.live_mask;
    if (is_warp_ready) {
      for (unsigned lane = 0; lane < WARP_SIZE; lane++) {
        bool is_live = warp.live_mask >> lane & 1;
        warp.published_values[lane] = is_live ? warp.submitted_values[lane] : next_random();
      }
      warp.ballot = warp.vote_mask;
      warp.runnable_mask = warp.live_mask;
      warp.waiting_mask = warp.vote_mask = 0;
    }
    bool is_barrier_complete = barrier_arrival_count == live_thread_count;
    if (is_barrier_complete) {
      for (Warp& block_warp : warps) block_warp.runnable_mask = block_warp.live_mask;
      barrier_arrival_count = 0;
    }
    switch_thread(is_barrier_complete || (is_warp_ready && next_random() % 4 == 0));
  }

  template <unsigned COUNT>
  void call_with_words() {
    ((void (*)(Words<COUNT>))launch.kernel)(*(Words<COUNT>*)&arguments);
  }

  // Both ABIs pass up to two words in registers, and all larger structs in the same way, so any
  // struct at least as long as the kernel's is compatible. The intermediate sizes only reduce
  // copying.
  void call_kernel() {
    Word word_count = launch.argument_count;
    if (word_count <= 2) return call_with_words<2>();
    if (word_count <= 16) return call_with_words<16>();
    if (word_count <= 64) return call_with_words<64>();
    call_with_words<MAX_ARGUMENTS>();
  }

  static void run_thread(Scheduler* self) {
    self->call_kernel();
    self->get_warp().live_mask &= ~self->get_lane_bit();
    if (--self->live_thread_count == 0) self->return_to_host(nullptr);
    self->suspend_thread();
  }

  void run_block(unsigned block) {
    Module& module = *launch.module;
    module.block.x = block;
    __builtin_memset(module.shared_begin, next_random() % 255 + 1,
                     module.shared_end - module.shared_begin);
    for (unsigned i = 0; i < BLOCK_SIZE; i++) {
      // The stack tops are staggered so that they do not map to the same cache sets.
      Word* frame = (Word*)(launch.stack_tops[i] - i % 32 * 64) - FRAME_WORDS;
      for (int word = 0; word < FRAME_WORDS; word++) frame[word] = 0;
      frame[RESUME_WORD] = (Word)&run_thread;
      saved_stack_pointers[i] = frame;
    }
    for (Warp& block_warp : warps) block_warp.live_mask = block_warp.runnable_mask = ~0u;
    live_thread_count = BLOCK_SIZE;
    preemption_point_count = 0;
    select_random_thread();
    emulator_switch(this, &host_stack_pointer, saved_stack_pointers[thread]);
  }

  void run_grid() {
    // A prime stride that exceeds any grid size visits each block once.
    constexpr Word PRIMES[] = {2147483659, 2654435761, 3266489917, 4294967291};
    Word stride = PRIMES[next_random() % 4], block = next_random() >> 1;
    for (Word i = 0; i < launch.block_count && !failure; i++) {
      block = (block + stride) % launch.block_count;
      run_block(block);
    }
  }
};

}  // namespace emulator

using namespace emulator;

void emulator_sync_block(Scheduler* scheduler) {
  scheduler->barrier_arrival_count++;
  scheduler->suspend_thread();
}

Word emulator_sync_warp(Scheduler* scheduler, WarpOperation operation, unsigned mask, Word value,
                        unsigned source_lane) {
  Warp& warp = scheduler->get_warp();
  if (mask != ~0u) scheduler->return_to_host("a warp operation requires the full lane mask");
  if (warp.waiting_mask && warp.operation != operation) {
    scheduler->return_to_host("deadlock: the lanes of a warp wait in different warp operations");
  }
  warp.operation = operation;
  warp.waiting_mask |= scheduler->get_lane_bit();
  warp.vote_mask |= value ? scheduler->get_lane_bit() : 0;
  warp.submitted_values[scheduler->thread % WARP_SIZE] = value;
  scheduler->suspend_thread();
  return operation >= SHUFFLE ? warp.published_values[source_lane] : warp.ballot;
}

void emulator_preempt(Scheduler* scheduler) {
  if (++scheduler->preemption_point_count > MAX_PREEMPTION_POINTS) {
    scheduler->return_to_host("livelock: a block executed more than 2^28 atomics and fences");
  }
  if (scheduler->next_random() % 8 == 0) scheduler->switch_thread(true);
}

void emulator_abort_launch(Scheduler* scheduler, const char* reason) {
  scheduler->return_to_host(reason);
}

// Returns null on success, or else an error message.
EMULATOR_EXPORT const char* emulator_run(const Launch* launch) {
  Scheduler scheduler = {*launch};
  for (unsigned i = 0; i < MAX_ARGUMENTS; i++) {
    scheduler.arguments.at[i] = i < launch->argument_count ? launch->arguments[i] : ~0ull;
  }
  launch->module->scheduler = &scheduler;
  launch->module->grid.x = launch->block_count;
  scheduler.run_grid();
  return scheduler.failure;
}
