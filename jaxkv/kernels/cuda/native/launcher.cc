// The one handler that launches any CUDA kernel for XLA. It needs none of CUDA's headers.
//
// It allocates nothing and waits for nothing, so XLA may record it in a CUDA graph.
#include <stdint.h>

#include "ffi.h"

namespace jaxkv {
namespace {

// `cuLaunchKernel`, or the stand-in of `on_host.h`.
using Launch = int (*)(void* kernel, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                       unsigned shared_bytes, void* stream, void** parameters, void** extra);

// The caller of `jaxkv_add` must keep the kernel and its strings alive.
struct Kernel {
  const char *name, *operand_types, *result_types;
  void* handle;
  Launch launch;
  int64_t threads, most_operands, most_results, most_numbers;
  const Kernel* next;
};

constexpr int kBuckets = 1024, kParameterBytes = 1 << 15;
const Kernel* kernels[kBuckets];

const Kernel*& bucket_of(const char* name, size_t length) {
  uint32_t hash = 0;
  for (size_t i = 0; i < length; ++i) hash = 31 * hash + name[i];
  return kernels[hash % kBuckets];
}

bool equals(const XLA_FFI_ByteSpan& text, const char* other) {
  return strlen(other) == text.len && !memcmp(text.ptr, other, text.len);
}

const Kernel* find(const XLA_FFI_ByteSpan& name) {
  const Kernel* kernel = __atomic_load_n(&bucket_of(name.ptr, name.len), __ATOMIC_ACQUIRE);
  while (kernel && !equals(name, kernel->name)) kernel = kernel->next;
  return kernel;
}

template <class T>
const T* attribute(const XLA_FFI_CallFrame& frame, const char* name, XLA_FFI_AttrType type) {
  for (int64_t i = 0; i < frame.attrs.size; ++i) {
    if (frame.attrs.types[i] == type && equals(*frame.attrs.names[i], name))
      return static_cast<const T*>(frame.attrs.attrs[i]);
  }
  return nullptr;
}

void copy_pointers(void** to, void* const* buffers, int64_t count) {
  for (int64_t i = 0; i < count; ++i) to[i] = static_cast<XLA_FFI_Buffer*>(buffers[i])->data;
}

// A call names its `kernel`. Its `numbers` are the count of blocks, and then the kernel's own.
XLA_FFI_Error* execute(const XLA_FFI_CallFrame& frame, void* stream) {
  const auto* name = attribute<XLA_FFI_ByteSpan>(frame, "kernel", XLA_FFI_AttrType_STRING);
  const auto* numbers = attribute<XLA_FFI_Array>(frame, "numbers", XLA_FFI_AttrType_ARRAY);
  const Kernel* kernel = name ? find(*name) : nullptr;
  if (!kernel) {
    return failure(frame, XLA_FFI_Error_Code_NOT_FOUND,
                   "This process has not loaded a CUDA kernel of jaxkv that the program calls. "
                   "Lower it with arguments on this GPU, or with JAXKV_KERNELS=0.");
  }
  if (auto* error = check_types(frame, kernel->operand_types, kernel->result_types)) return error;
  const bool has_numbers = numbers && numbers->dtype == XLA_FFI_DataType_U32 && numbers->size;
  const int64_t most_pointers = kernel->most_operands + kernel->most_results;
  if (!has_numbers || int64_t(numbers->size) - 1 > kernel->most_numbers ||
      frame.args.size > kernel->most_operands || frame.rets.size > kernel->most_results ||
      8 * most_pointers + 4 * kernel->most_numbers > kParameterBytes) {
    return failure(frame, XLA_FFI_Error_Code_INVALID_ARGUMENT,
                   "A CUDA kernel of jaxkv was called with arguments that it has no room for.");
  }

  // The driver copies all the room that the kernel has, used or not.
  void* memory[kParameterBytes / 8];
  void* parameters[] = {memory, memory + kernel->most_operands, memory + most_pointers};
  const uint32_t* words = static_cast<const uint32_t*>(numbers->data);
  memset(memory, 0, 8 * most_pointers + 4 * kernel->most_numbers);
  copy_pointers(memory, frame.args.args, frame.args.size);
  copy_pointers(memory + kernel->most_operands, frame.rets.rets, frame.rets.size);
  memcpy(parameters[2], words + 1, 4 * (numbers->size - 1));
  const int status = kernel->launch(kernel->handle, words[0], 1, 1, kernel->threads, 1, 1, 0,
                                    stream, parameters, nullptr);
  if (!status) return nullptr;
  char message[256];
  snprintf(message, sizeof message,
           "Launching jaxkv's kernel %s gave CUDA error %d. JAXKV_KERNELS=0 does without kernels.",
           kernel->name, status);
  return failure(frame, XLA_FFI_Error_Code_INTERNAL, message);
}

}  // namespace
}  // namespace jaxkv

// Only one thread at a time may call this. Other threads may launch kernels meanwhile.
extern "C" void jaxkv_add(jaxkv::Kernel* kernel) {
  const jaxkv::Kernel*& bucket = jaxkv::bucket_of(kernel->name, strlen(kernel->name));
  kernel->next = bucket;
  __atomic_store_n(&bucket, kernel, __ATOMIC_RELEASE);
}

extern "C" XLA_FFI_Error* jaxkv_on_gpu(XLA_FFI_CallFrame* frame) {
  if (jaxkv::describe(*frame, XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE)) return nullptr;
  XLA_FFI_Stream_Get_Args stream = {XLA_FFI_Stream_Get_Args_STRUCT_SIZE, nullptr, frame->ctx,
                                    nullptr};
  if (XLA_FFI_Error* error = frame->api->XLA_FFI_Stream_Get(&stream)) return error;
  return jaxkv::execute(*frame, stream.stream);
}

extern "C" XLA_FFI_Error* jaxkv_on_host(XLA_FFI_CallFrame* frame) {
  return jaxkv::describe(*frame, 0) ? nullptr : jaxkv::execute(*frame, nullptr);
}
