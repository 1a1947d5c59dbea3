// What every FFI handler does: answering XLA's query for metadata, and checking its buffers' types.
//
// This uses the FFI's C interface, since the C++ one takes ten times as long to compile.
#pragma once

#include <stdio.h>
#include <string.h>

#include "xla/ffi/api/c_api.h"

namespace jaxkv {

// XLA's first call only asks about the handler. Returns whether this is that call.
inline bool describe(const XLA_FFI_CallFrame& frame, XLA_FFI_Handler_Traits traits) {
  if (!frame.extension_start || frame.extension_start->type != XLA_FFI_Extension_Metadata)
    return false;
  auto* metadata = reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame.extension_start)->metadata;
  metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR,
                           XLA_FFI_API_MINOR};
  metadata->traits = traits;
  metadata->state_type_id = {0};
  return true;
}

inline XLA_FFI_Error* failure(const XLA_FFI_CallFrame& frame, XLA_FFI_Error_Code code,
                              const char* message) {
  XLA_FFI_Error_Create_Args error = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, message, code};
  return frame.api->XLA_FFI_Error_Create(&error);
}

inline const char* name_of(XLA_FFI_DataType dtype) {
  switch (dtype) {
    case XLA_FFI_DataType_PRED: return "bool";
    case XLA_FFI_DataType_S32: return "int32";
    case XLA_FFI_DataType_U16: return "uint16";
    case XLA_FFI_DataType_U32: return "uint32";
    case XLA_FFI_DataType_F16: return "float16";
    case XLA_FFI_DataType_BF16: return "bfloat16";
    case XLA_FFI_DataType_F32: return "float32";
    default: return "?";
  }
}

// A signature such as "int32/1 |float32/2 uint32/0 " has the dtypes and ranks of the first buffers,
// and after the bar those of each table. Returns the number of tables, or -1 if the buffers differ.
inline int64_t count_tables(const char* signature, void* const* buffers, int64_t count) {
  const char *each = strchr(signature, '|') + 1, *next = signature;
  int64_t tables = 0;
  for (int64_t i = 0; i < count; ++i) {
    const XLA_FFI_Buffer& buffer = *static_cast<XLA_FFI_Buffer*>(buffers[i]);
    if (!*next || *next == '|') next = each, ++tables;
    for (const char* name = name_of(buffer.dtype); *name; ++name) {
      if (*next++ != *name) return -1;
    }
    if (*next++ != '/') return -1;
    int64_t rank = 0;
    while (*next != ' ') rank = 10 * rank + *next++ - '0';
    if (rank != buffer.rank) return -1;
    ++next;
  }
  return !*next || *next == '|' ? tables : -1;
}

// An error unless a call's operands and results are those of a kernel, for equally many tables.
inline XLA_FFI_Error* check_types(const XLA_FFI_CallFrame& frame, const char* operands,
                                  const char* results) {
  const int64_t given = count_tables(operands, frame.args.args, frame.args.size);
  const int64_t returned = count_tables(results, frame.rets.rets, frame.rets.size);
  const auto repeats = [](const char* signature) { return strchr(signature, '|')[1] != 0; };
  const bool differ = repeats(operands) && repeats(results) && given != returned;
  if (given >= 0 && returned >= 0 && !differ) return nullptr;
  char message[1024];
  snprintf(message, sizeof message,
           "A kernel of jaxkv was called with other types or ranks than the operands `%s` and the "
           "results `%s`. Compile the program anew with this version of jaxkv.",
           operands, results);
  return failure(frame, XLA_FFI_Error_Code_INVALID_ARGUMENT, message);
}

}  // namespace jaxkv
