// The interface between an emulated kernel and the scheduler. This file is prepended to both.

namespace emulator {

struct Scheduler;

struct Index {
  unsigned x;
};

// Every compiled image exports one of these, as `emulator_module`.
struct Module {
  char* shared_begin;
  char* shared_end;
  Scheduler* scheduler;
  Index thread, block, grid;
};

enum WarpOperation { SYNC, BALLOT, ANY, ALL, SHUFFLE, SHUFFLE_UP, SHUFFLE_DOWN, SHUFFLE_XOR };

}  // namespace emulator

#define EMULATOR_EXPORT extern "C" __attribute__((visibility("default")))

EMULATOR_EXPORT void emulator_sync_block(emulator::Scheduler*);

// Waits for all live lanes of the warp. A shuffle returns the value of `source_lane`; other
// operations return a mask of the lanes whose `value` is nonzero.
EMULATOR_EXPORT unsigned long long emulator_sync_warp(emulator::Scheduler*, emulator::WarpOperation,
                                                      unsigned mask, unsigned long long value,
                                                      unsigned source_lane);

// A preemption point: switches to another thread at random.
EMULATOR_EXPORT void emulator_preempt(emulator::Scheduler*);

// Aborts the launch with the error message `reason`.
EMULATOR_EXPORT void emulator_abort_launch(emulator::Scheduler*, const char* reason);
