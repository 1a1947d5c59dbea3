// The interface between the runtime and a kernel. A kernel knows nothing of XLA or of threads.
//
// Kernels include no standard header but this one's, since each is compiled while a user waits.
#pragma once

#include <stdint.h>

#define JAXKV_INLINE __attribute__((always_inline))

namespace jaxkv {

struct Array {
  void* data;
  int64_t length;  // Of the first axis.

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

// The first two operands of every kernel. `numbers` is uint32, and starts with the table's rows.
enum Operand { kNumbers, kIds };

// One occurrence of an id. Those of the same id are chained, in the order of their positions.
struct Entry {
  int32_t id;
  int32_t position;
  int32_t next;  // Or 0, which is no entry's index.
  int32_t is_first;
};

// The part of one table's work that a thread does.
struct Share {
  const Array* operands;
  const Array* results;
  int64_t begin, end;  // Positions among the ids; if there are entries, indices into `firsts`.

  // Only for a kernel that has entries. All their rows are in range.
  const Entry* entries;
  const int32_t* firsts;  // The index of each distinct id's first entry.
  const int32_t* vacant;  // The places in a merged list that no row takes.
  int64_t num_vacant;
  bool is_by_id;

  // A row's place in a merged list is that of its first entry, or its id if that makes it shorter.
  int64_t place(const Entry& first) const { return is_by_id ? first.id : first.position; }
  uint32_t num_rows() const { return operands[kNumbers].as<uint32_t>()[0]; }
};

// With `kMerged`, one thread has all the entries of a row. With `kAsListed`, each is by itself. So
// it is with `kCounted`, but the last operand is an int32 that says how many of the ids to take.
enum Entries { kNoEntries, kAsListed, kCounted, kMerged };

struct Kernel {
  const char *operand_types, *result_types;  // As `ffi.h` reads them.
  int64_t num_operands, num_results;         // For each table. One call may serve many.
  int64_t bytes_per_id;                      // Memory traffic, which sets the number of threads.
  Entries entries;
  bool lists;  // Whether a result is a merged list, whose vacant places it fills.
  void (*run)(const Share&);
};

}  // namespace jaxkv

// Makes a library an FFI handler. Whoever loads it points `jaxkv_runtime` at `jaxkv_execute`.
#define JAXKV_EXPORT(...)                              \
  extern "C" {                                         \
  void* (*jaxkv_runtime)(void*, const jaxkv::Kernel*); \
  void* jaxkv_handler(void* frame) {                   \
    static const jaxkv::Kernel kernel = __VA_ARGS__;   \
    return jaxkv_runtime(frame, &kernel);              \
  }                                                    \
  }
