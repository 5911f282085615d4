#include "jax-ops/src/xla/shim.h"

#include <algorithm>
#include <string>
#include <string_view>

#include "jax-ops/src/xla/shim.rs.h"

namespace jax_ops {
namespace {

// The FFI version of jaxlib 0.9, which later runtimes accept too.
constexpr int kOldestMinorVersion = 2;

bool succeeded(const CallFrame& frame, XLA_FFI_Error* error) {
  if (error == nullptr) return true;
  XLA_FFI_Error_Destroy_Args args{XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, nullptr, error};
  frame.api->XLA_FFI_Error_Destroy(&args);
  return false;
}

RawBuffer describe(const void* opaque) {
  const auto& buffer = *static_cast<const XLA_FFI_Buffer*>(opaque);
  return {buffer.dtype, reinterpret_cast<size_t>(buffer.data), buffer.dims,
          static_cast<size_t>(buffer.rank)};
}

template <class T>
const T* attribute(const CallFrame& frame, rust::Str name, XLA_FFI_AttrType type) {
  const std::string_view wanted(name.data(), name.size());
  for (int64_t i = 0; i < frame.attrs.size; ++i) {
    const XLA_FFI_ByteSpan& key = *frame.attrs.names[i];
    if (std::string_view(key.ptr, key.len) != wanted) continue;
    return frame.attrs.types[i] == type ? static_cast<const T*>(frame.attrs.attrs[i]) : nullptr;
  }
  return nullptr;
}

}  // namespace

bool answer_metadata_query(const CallFrame& frame, bool is_capturable) noexcept {
  auto* extension = frame.extension_start;
  if (extension == nullptr || extension->type != XLA_FFI_Extension_Metadata) return false;

  // A runtime refuses a handler that is newer than itself, and then JAX's backend does not start.
  const int runtime = frame.api ? frame.api->api_version.minor_version : kOldestMinorVersion;
  auto* metadata = reinterpret_cast<XLA_FFI_Metadata_Extension*>(extension)->metadata;
  metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR,
                           std::min(XLA_FFI_API_MINOR, runtime)};
  metadata->traits = is_capturable ? XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE : 0;
  return true;
}

bool is_execute_stage(const CallFrame& frame) noexcept {
  return frame.stage == XLA_FFI_ExecutionStage_EXECUTE;
}

XlaError* make_error(const CallFrame& frame, int32_t code, rust::Str message) noexcept {
  const std::string terminated(message);
  XLA_FFI_Error_Create_Args args{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, terminated.c_str(),
                                 static_cast<XLA_FFI_Error_Code>(code)};
  return frame.api->XLA_FFI_Error_Create(&args);
}

size_t operand_count(const CallFrame& frame) noexcept { return frame.args.size; }

size_t result_count(const CallFrame& frame) noexcept { return frame.rets.size; }

RawBuffer operand(const CallFrame& frame, size_t index) noexcept {
  const bool found =
      index < operand_count(frame) && frame.args.types[index] == XLA_FFI_ArgType_BUFFER;
  return found ? describe(frame.args.args[index]) : RawBuffer{};
}

RawBuffer result(const CallFrame& frame, size_t index) noexcept {
  const bool found =
      index < result_count(frame) && frame.rets.types[index] == XLA_FFI_RetType_BUFFER;
  return found ? describe(frame.rets.rets[index]) : RawBuffer{};
}

bool integer_attribute(const CallFrame& frame, rust::Str name, int64_t& value) noexcept {
  const auto* scalar = attribute<XLA_FFI_Scalar>(frame, name, XLA_FFI_AttrType_SCALAR);
  if (scalar == nullptr || scalar->dtype != XLA_FFI_DataType_S64) return false;
  value = *static_cast<const int64_t*>(scalar->value);
  return true;
}

rust::Slice<const uint8_t> text_attribute(const CallFrame& frame, rust::Str name) noexcept {
  const auto* text = attribute<XLA_FFI_ByteSpan>(frame, name, XLA_FFI_AttrType_STRING);
  if (text == nullptr || text->len == 0) return {};
  return {reinterpret_cast<const uint8_t*>(text->ptr), text->len};
}

bool stream(const CallFrame& frame, size_t& handle) noexcept {
  XLA_FFI_Stream_Get_Args args{XLA_FFI_Stream_Get_Args_STRUCT_SIZE, nullptr, frame.ctx, nullptr};
  if (!succeeded(frame, frame.api->XLA_FFI_Stream_Get(&args))) return false;
  handle = reinterpret_cast<size_t>(args.stream);
  return true;
}

size_t thread_count(const CallFrame& frame) noexcept {
  int64_t count = 0;
  XLA_FFI_ThreadPool_NumThreads_Args args{XLA_FFI_ThreadPool_NumThreads_Args_STRUCT_SIZE, nullptr,
                                          frame.ctx, &count};
  return succeeded(frame, frame.api->XLA_FFI_ThreadPool_NumThreads(&args)) ? count : 0;
}

void schedule(const CallFrame& frame, rust::Box<Job> job) noexcept {
  auto run = [](void* raw) { run_job(rust::Box<Job>::from_raw(static_cast<Job*>(raw))); };
  Job* raw = job.into_raw();
  XLA_FFI_ThreadPool_Schedule_Args args{XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE, nullptr,
                                        frame.ctx, run, raw};
  // A refused job is dropped: the caller does whatever work no helper takes.
  if (!succeeded(frame, frame.api->XLA_FFI_ThreadPool_Schedule(&args)))
    rust::Box<Job>::from_raw(raw);
}

}  // namespace jax_ops
