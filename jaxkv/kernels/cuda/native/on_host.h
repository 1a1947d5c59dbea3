// Lets a CPU run a CUDA kernel's own source, so that it can be tested and sanitized without a GPU.
//
// Each lane of a warp is a coroutine that goes through all the warps, from the last to the first.
// It runs ahead of the others until it must wait for its group, as CUDA allows it to. So a kernel
// that counts on an order that it has not asked for gives a wrong result here. Before an atomic
// operation, a lane lets another one run, so that those of different threads interleave.
#pragma once

#include <fenv.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __grid_constant__
#define __launch_bounds__(threads, blocks)
#define JAXKV_INLINE
#define JAXKV_UNROLL
#define JAXKV_UNROLL_CHUNKS
#define JAXKV_NO_UNROLL
#define JAXKV_IN_GLOBAL_MEMORY(pointer)
// What the stand-in for `cuLaunchKernel` takes for a kernel.
#define JAXKV_ON_HOST(name) \
  extern "C" void name##_on_host(void** parameters) { on_host::call(name, parameters); }

namespace on_host {

constexpr int kWarp = 32, kStackBytes = 1 << 16;

struct Index {
  uint32_t x;
};

struct Lane {
  ucontext_t context;
  uint64_t turns;       // How many times it has met its group.
  uint32_t offered[2];  // No lane is more than one turn ahead of another.
  bool is_done;
};

struct Grid {
  void (*kernel)(void**);
  void** parameters;
  uint32_t blocks, threads;
  Index thread, block;
  int running;
  ucontext_t caller;
  Lane lanes[kWarp];
  alignas(16) char stacks[kWarp][kStackBytes];
};

static thread_local Grid* grid;

[[noreturn]] inline void fail(const char* message) {
  fprintf(stderr, "jaxkv's emulated CUDA kernel %s.\n", message);
  abort();
}

template <class Operands, class Results, class Numbers>
void call(void (*kernel)(Operands, Results, Numbers), void** parameters) {
  kernel(*static_cast<Operands*>(parameters[0]), *static_cast<Results*>(parameters[1]),
         *static_cast<Numbers*>(parameters[2]));
}

inline void switch_to(int other) {
  const Index thread = grid->thread, block = grid->block;
  Lane& lane = grid->lanes[grid->running];
  swapcontext(&lane.context, &grid->lanes[grid->running = other].context);
  grid->thread = thread, grid->block = block;
}

// Offers a value to the lanes of `mask`, and waits for theirs. Returns where the values are.
inline int meet(uint32_t mask, uint32_t value) {
  Lane& lane = grid->lanes[grid->running];
  if (!(mask >> grid->running & 1)) fail("has left a lane out of its own mask");
  lane.offered[++lane.turns % 2] = value;
  for (int other = 0; other < kWarp; ++other) {
    while (mask >> other & 1 && grid->lanes[other].turns < lane.turns) {
      if (grid->lanes[other].is_done) fail("waits for a lane that has ended");
      switch_to(other);
    }
  }
  return lane.turns % 2;
}

// The lanes of `mask` that offer what is `wanted`.
inline uint32_t lanes_offering(uint32_t mask, uint32_t value, uint32_t wanted) {
  const int turn = meet(mask, value);
  uint32_t found = 0;
  for (int other = 0; other < kWarp; ++other)
    found |= uint32_t{grid->lanes[other].offered[turn] == wanted} << other;
  return found & mask;
}

// Replaces a word with `change` of it, and returns what it was.
template <class Change>
int32_t atomically(int32_t* word, Change change) {
  const int other = (grid->running + 13) % kWarp;
  if (!grid->lanes[other].is_done) switch_to(other);
  const int32_t old = *word;
  *word = change(old);
  return old;
}

inline void run_lane() {
  const int own = grid->running;
  for (uint32_t block = grid->blocks; block--;) {
    for (uint32_t warp = grid->threads / kWarp; warp--;) {
      grid->block = {block}, grid->thread = {warp * kWarp + own};
      grid->kernel(grid->parameters);
    }
  }
  grid->lanes[own].is_done = true;
}

inline void start(Lane& lane, char* stack) {
  getcontext(&lane.context);
  lane.context.uc_stack.ss_sp = stack, lane.context.uc_stack.ss_size = kStackBytes;
  lane.context.uc_link = &grid->caller;
  makecontext(&lane.context, run_lane, 0);
  lane.turns = 0, lane.is_done = false;
}

inline void resume(int lane) {
  swapcontext(&grid->caller, &grid->lanes[grid->running = lane].context);
}

}  // namespace on_host

#define threadIdx on_host::grid->thread
#define blockIdx on_host::grid->block

inline void __syncwarp(uint32_t mask) { on_host::meet(mask, 0); }

inline int __shfl_sync(uint32_t mask, int value, int other) {
  if (other < 0 || other >= on_host::kWarp || !(mask >> other & 1))
    on_host::fail("reads a lane that is not in its mask");
  const int turn = on_host::meet(mask, value);
  return on_host::grid->lanes[other].offered[turn];
}

inline uint32_t __ballot_sync(uint32_t mask, bool flag) {
  return on_host::lanes_offering(mask, flag, true);
}

inline uint32_t __match_any_sync(uint32_t mask, uint32_t value) {
  return on_host::lanes_offering(mask, value, value);
}

inline int __popc(uint32_t bits) { return __builtin_popcount(bits); }
inline int __ffs(uint32_t bits) { return __builtin_ffs(bits); }

inline int32_t atomicAdd(int32_t* word, int32_t value) {
  return on_host::atomically(word, [&](int32_t old) { return old + value; });
}

inline int32_t atomicMin(int32_t* word, int32_t value) {
  return on_host::atomically(word, [&](int32_t old) { return old < value ? old : value; });
}

inline int32_t atomicExch(int32_t* word, int32_t value) {
  return on_host::atomically(word, [&](int32_t) { return value; });
}

inline int32_t atomicCAS(int32_t* word, int32_t expected, int32_t value) {
  return on_host::atomically(word, [&](int32_t old) { return old == expected ? value : old; });
}

inline uint32_t __float_as_uint(float x) {
  uint32_t bits;
  memcpy(&bits, &x, sizeof bits);
  return bits;
}

inline float __uint_as_float(uint32_t bits) {
  float x;
  memcpy(&x, &bits, sizeof x);
  return x;
}

inline float __shfl_xor_sync(uint32_t mask, float value, int gap) {
  return __uint_as_float(__shfl_sync(mask, __float_as_uint(value), on_host::grid->running ^ gap));
}

// As `cuLaunchKernel`, for a grid and blocks of one axis. It returns when the kernel is done.
extern "C" int jaxkv_launch_on_host(void* kernel, unsigned blocks, unsigned, unsigned,
                                    unsigned threads, unsigned, unsigned, unsigned, void*,
                                    void** parameters, void**) {
  using namespace on_host;
  constexpr int kInvalidValue = 1, kOutOfMemory = 2;
  if (!blocks || blocks >> 31 || !threads || threads > 1024 || threads % kWarp)
    return kInvalidValue;
  if (!(grid = static_cast<Grid*>(malloc(sizeof(Grid))))) return kOutOfMemory;
  grid->kernel = reinterpret_cast<void (*)(void**)>(kernel), grid->parameters = parameters;
  grid->blocks = blocks, grid->threads = threads;
  fenv_t callers;  // XLA's threads take subnormal numbers for zero, and a GPU does not.
  fegetenv(&callers), fesetenv(FE_DFL_ENV);
  for (int lane = 0; lane < kWarp; ++lane) start(grid->lanes[lane], grid->stacks[lane]);
  for (int lane = 0; lane < kWarp; ++lane) {
    while (!grid->lanes[lane].is_done) resume(lane);
  }
  fesetenv(&callers);
  free(grid);
  return 0;
}
