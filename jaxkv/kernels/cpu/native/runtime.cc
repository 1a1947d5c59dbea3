// Runs a kernel for XLA: unpacks the call, cuts the work into shares, and hands those to threads.
#include <fenv.h>
#include <sched.h>

#include "ffi.h"
#include "merger.h"
#include "pages.h"

namespace jaxkv {
namespace {

constexpr int64_t kBytesPerThread = 1 << 17;  // Less work ends before another thread wakes up.
constexpr int64_t kTasksPerThread = 8;        // So that the threads end at about the same time.
constexpr int kSpins = 1 << 14;

struct Task {
  int64_t table;
  uint32_t part, parts;
};

// One call's work. A helper may start long after the call has returned, so the last user frees it.
struct Job {
  const Kernel* kernel;
  Array *operands, *results;
  Task* tasks;
  int64_t num_tasks, next_task, num_done, num_users;
  bool has_failed;
  fenv_t arithmetic;  // The caller's rounding and treatment of subnormal numbers.
};

bool run(const Job& job, const Task& task) {
  const Kernel& kernel = *job.kernel;
  Share share = {};
  share.operands = job.operands + task.table * kernel.num_operands;
  share.results = job.results + task.table * kernel.num_results;
  static thread_local Merger merger;
  if (kernel.entries == kMerged) {
    if (!merger.merge(share, task.part, task.parts, kernel.lists)) return false;
  } else if (kernel.entries != kNoEntries) {
    if (!merger.list(share, task.part, task.parts, kernel.lists)) return false;
  } else {
    share.begin = share.results[0].length * task.part / task.parts;
    share.end = share.results[0].length * (task.part + 1) / task.parts;
  }
  kernel.run(share);
  return true;
}

void work(Job& job) {
  for (int64_t i; (i = __atomic_fetch_add(&job.next_task, 1, __ATOMIC_RELAXED)) < job.num_tasks;) {
    if (!run(job, job.tasks[i])) __atomic_store_n(&job.has_failed, true, __ATOMIC_RELAXED);
    __atomic_fetch_add(&job.num_done, 1, __ATOMIC_RELEASE);
  }
}

void release(Job* job) {
  if (__atomic_sub_fetch(&job->num_users, 1, __ATOMIC_ACQ_REL) == 0) free(job);
}

void help(void* shared) {
  Job* job = static_cast<Job*>(shared);
  fenv_t own;
  fegetenv(&own);
  fesetenv(&job->arithmetic);
  work(*job);
  fesetenv(&own);
  release(job);
}

// An error is discarded, since without a thread pool the caller simply does all the work.
bool succeeded(const XLA_FFI_Api* api, XLA_FFI_Error* error) {
  XLA_FFI_Error_Destroy_Args args = {XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, nullptr, error};
  if (error) api->XLA_FFI_Error_Destroy(&args);
  return !error;
}

int64_t threads_for(const XLA_FFI_CallFrame& frame, int64_t bytes) {
  int64_t wanted = bytes / kBytesPerThread, in_pool = 1;
  XLA_FFI_ThreadPool_NumThreads_Args args = {XLA_FFI_ThreadPool_NumThreads_Args_STRUCT_SIZE,
                                             nullptr, frame.ctx, &in_pool};
  if (wanted < 2 || !succeeded(frame.api, frame.api->XLA_FFI_ThreadPool_NumThreads(&args)))
    return 1;
  return in_pool < 1 ? 1 : in_pool < wanted ? in_pool : wanted;
}

Array unpack(void* argument) {
  const XLA_FFI_Buffer& buffer = *static_cast<XLA_FFI_Buffer*>(argument);
  return {buffer.data, buffer.rank ? buffer.dims[0] : 1};
}

void prepare_result(const XLA_FFI_Buffer& buffer, const Array* operands, int64_t num_operands) {
  const bool is_narrow =
      buffer.dtype == XLA_FFI_DataType_F16 || buffer.dtype == XLA_FFI_DataType_BF16;
  int64_t bytes = is_narrow ? 2 : 4;
  for (int64_t axis = 0; axis < buffer.rank; ++axis) bytes *= buffer.dims[axis];
  bool is_in_place = false;
  for (int64_t i = 0; i < num_operands; ++i) is_in_place |= operands[i].data == buffer.data;
  prefer_huge_pages(buffer.data, bytes, is_in_place);
}

// Returns false if there was no memory.
bool execute(const XLA_FFI_CallFrame& frame, const Kernel& kernel) {
  const int64_t num_tables = frame.args.size / kernel.num_operands;
  const auto ids_of = [&](int64_t table) {
    void* const* own = frame.args.args + table * kernel.num_operands;
    const int64_t length = unpack(own[kIds]).length;
    if (kernel.entries != kCounted) return length;
    const int64_t number = *unpack(own[kernel.num_operands - 1]).as<int32_t>();
    return number < 0 ? 0 : number < length ? number : length;
  };
  int64_t num_ids = 0;
  for (int64_t table = 0; table < num_tables; ++table) num_ids += ids_of(table);
  if (!num_ids && kernel.entries == kCounted) return true;
  const int64_t threads = threads_for(frame, num_ids * kernel.bytes_per_id);
  const int64_t wanted = threads == 1 ? 1 : threads * kTasksPerThread;

  const int64_t num_arrays = frame.args.size + frame.rets.size;
  const int64_t size =
      sizeof(Job) + num_arrays * sizeof(Array) + (num_tables + wanted) * sizeof(Task);
  Job* job = static_cast<Job*>(calloc(1, size));
  if (!job) return false;
  job->kernel = &kernel;
  job->operands = reinterpret_cast<Array*>(job + 1);
  job->results = job->operands + frame.args.size;
  job->tasks = reinterpret_cast<Task*>(job->operands + num_arrays);
  for (int64_t i = 0; i < frame.args.size; ++i) job->operands[i] = unpack(frame.args.args[i]);
  for (int64_t i = 0; i < frame.rets.size; ++i) {
    job->results[i] = unpack(frame.rets.rets[i]);
    const Array* own = job->operands + i / kernel.num_results * kernel.num_operands;
    prepare_result(*static_cast<XLA_FFI_Buffer*>(frame.rets.rets[i]), own, kernel.num_operands);
  }
  for (int64_t table = 0; table < num_tables && num_ids; ++table) {
    job->operands[table * kernel.num_operands + kIds].length = ids_of(table);
    uint32_t parts = static_cast<uint32_t>((ids_of(table) * wanted + num_ids - 1) / num_ids);
    // Each part of a merge reads all the ids, so there are no more of those than threads.
    if (kernel.entries == kMerged && parts > threads) parts = static_cast<uint32_t>(threads);
    for (uint32_t part = 0; part < parts; ++part)
      job->tasks[job->num_tasks++] = {table, part, parts};
  }

  job->num_users = threads;
  if (threads > 1) fegetenv(&job->arithmetic);
  for (int64_t i = 1; i < threads; ++i) {
    XLA_FFI_ThreadPool_Schedule_Args args = {XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE, nullptr,
                                             frame.ctx, help, job};
    if (!succeeded(frame.api, frame.api->XLA_FFI_ThreadPool_Schedule(&args))) release(job);
  }
  work(*job);
  // Only tasks that are running are waited for, so a busy pool cannot make this hang.
  for (int64_t i = 0; __atomic_load_n(&job->num_done, __ATOMIC_ACQUIRE) < job->num_tasks; ++i) {
    if (i > kSpins) sched_yield();
  }
  const bool has_failed = job->has_failed;
  release(job);
  return !has_failed;
}

}  // namespace
}  // namespace jaxkv

extern "C" void* jaxkv_execute(void* call, const jaxkv::Kernel* kernel) {
  const XLA_FFI_CallFrame& frame = *static_cast<XLA_FFI_CallFrame*>(call);
  if (jaxkv::describe(frame, 0)) return nullptr;
  if (auto* error = jaxkv::check_types(frame, kernel->operand_types, kernel->result_types))
    return error;
  if (jaxkv::execute(frame, *kernel)) return nullptr;
  return jaxkv::failure(frame, XLA_FFI_Error_Code_RESOURCE_EXHAUSTED,
                        "jaxkv has no memory to merge this many ids. Use fewer.");
}
