// Adds one to some rows of some arrays, as quickly as the memory allows.
#include <omp.h>
#include <stdint.h>

struct Table {
  int64_t num_arrays;
  float* arrays[3];
  int64_t widths[3];
};

static void touch(const Table& table, const int32_t* ids, int64_t count, int64_t ahead) {
  for (int64_t i = -ahead; i < count; ++i) {
    for (int64_t a = 0; a < table.num_arrays; ++a) {
      const int64_t width = table.widths[a];
      if (i + ahead < count) {
        const float* row = table.arrays[a] + ids[i + ahead] * width;
        for (int64_t column = 0; column < width; column += 16) __builtin_prefetch(row + column);
        __builtin_prefetch(row + width - 1);
      }
      if (i < 0) continue;
      float* row = table.arrays[a] + ids[i] * width;
#pragma omp simd
      for (int64_t column = 0; column < width; ++column) row[column] += 1;
    }
  }
}

// `ids` has `stride` places for each table, of which the first `counts[table]` are distinct rows.
extern "C" void step(const Table* tables, int64_t num_tables, const int32_t* ids, int64_t stride,
                     const int64_t* counts, int64_t threads, int64_t ahead) {
#pragma omp parallel num_threads(threads)
  for (int64_t t = 0; t < num_tables; ++t) {
    const int64_t own = omp_get_thread_num(), all = omp_get_num_threads();
    if (num_tables >= 4 * all) {  // Whole tables, so that no cache line changes hands.
      if (t % all == own) touch(tables[t], ids + t * stride, counts[t], ahead);
    } else {
      const int64_t begin = counts[t] * own / all, end = counts[t] * (own + 1) / all;
      touch(tables[t], ids + t * stride + begin, end - begin, ahead);
    }
  }
}
