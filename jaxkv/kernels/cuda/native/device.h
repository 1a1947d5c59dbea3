// What every CUDA kernel starts from: its arguments, and the lanes that hold a row between them.
//
// The including file defines the sizes, such as `kLanes` and `kThreads`. No standard header is
// included, since NVRTC has none. On a CPU, `on_host.h` comes first.
#pragma once

#ifdef __CUDACC_RTC__
using int32_t = int;
using int64_t = long long;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long long;
#define JAXKV_UNROLL _Pragma("unroll")
#define JAXKV_UNROLL_CHUNKS _Pragma("unroll kUnrolledChunks")
#define JAXKV_NO_UNROLL _Pragma("unroll 1")
#define JAXKV_IN_GLOBAL_MEMORY(pointer) __builtin_assume(__isGlobal(pointer))
#define JAXKV_ON_HOST(...)
#define JAXKV_INLINE __attribute__((always_inline))
#endif

namespace jaxkv {

template <class T, int kCount>
struct List {
  T at[kCount];
};

// A kernel's arguments. They stay in the constant memory of the launch's parameters, so they can be
// indexed for any number of tables.
struct Arguments {
  void* const* operands;
  void* const* results;
  const uint32_t* numbers;

  template <class T>
  JAXKV_INLINE const T* operand(int index) const {
    JAXKV_IN_GLOBAL_MEMORY(operands[index]);
    return static_cast<const T*>(operands[index]);
  }

  template <class T>
  JAXKV_INLINE T* result(int index) const {
    JAXKV_IN_GLOBAL_MEMORY(results[index]);
    return static_cast<T*>(results[index]);
  }
};

// Makes a kernel of a function of `Arguments`, with room for so many of each kind. It asks for no
// more than one block on a multiprocessor, or ptxas would save registers by loading rows in turn.
#define JAXKV_KERNEL(name, kOperands, kResults, kNumbers, ...)                \
  extern "C" __global__ void __launch_bounds__(kThreads, 1)                   \
      name(const __grid_constant__ jaxkv::List<void*, kOperands> operands,    \
           const __grid_constant__ jaxkv::List<void*, kResults> results,      \
           const __grid_constant__ jaxkv::List<uint32_t, kNumbers> numbers) { \
    __VA_ARGS__({operands.at, results.at, numbers.at});                       \
  }                                                                           \
  JAXKV_ON_HOST(name)

// A *group* of `kLanes` neighbouring threads does one row's work, and all take the same branches.
inline JAXKV_INLINE int lane() { return threadIdx.x % kLanes; }
inline JAXKV_INLINE uint32_t lanes_of_group() {
  return 0xFFFFFFFFu >> (32 - kLanes) << (threadIdx.x % 32 - lane());
}

inline JAXKV_INLINE int lesser(int x, int y) { return x < y ? x : y; }
inline JAXKV_INLINE int greater(int x, int y) { return x > y ? x : y; }

// Binary search for the first index of [begin, end) at which `holds` is false. It must be true
// before that index, and false from there on.
template <class Holds>
inline JAXKV_INLINE int bisect(int begin, int end, Holds holds) {
  while (begin < end) {
    const int middle = uint32_t(begin + end) / 2;
    if (holds(middle))
      begin = middle + 1;
    else
      end = middle;
  }
  return begin;
}

// A launch's numbers: how many tables it has, an option, and then as many for each table. Each
// table has blocks of its own, and its first number is the first of those.
enum Number { kTables, kOption, kSharedNumbers };

// The table of this thread, with its numbers, and which of its groups the thread is in.
struct Place {
  int table;
  const uint32_t* own;
  int group;

  JAXKV_INLINE Place(const Arguments& arguments, int numbers_per_table) {
    const uint32_t* numbers = arguments.numbers + kSharedNumbers;
    const auto has_started = [&](int other) JAXKV_INLINE {
      return numbers[other * numbers_per_table] <= blockIdx.x;
    };
    table = bisect(1, arguments.numbers[kTables], has_started) - 1;
    own = numbers + table * numbers_per_table;
    group = (blockIdx.x - own[0]) * (kThreads / kLanes) + threadIdx.x / kLanes;
  }
};

}  // namespace jaxkv
