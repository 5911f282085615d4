// Reads XLA's call frame for Rust. Only what has kept its layout since jaxlib 0.9 is used, so one
// binary serves every supported jaxlib.
#pragma once

#include <cstddef>
#include <cstdint>

#include "rust/cxx.h"
#include "xla/ffi/api/c_api.h"

namespace jax_ops {

using CallFrame = XLA_FFI_CallFrame;
using XlaError = XLA_FFI_Error;
struct RawBuffer;
struct Job;

bool answer_metadata_query(const CallFrame& frame, bool is_capturable) noexcept;
bool is_execute_stage(const CallFrame& frame) noexcept;
XlaError* make_error(const CallFrame& frame, int32_t code, rust::Str message) noexcept;

size_t operand_count(const CallFrame& frame) noexcept;
size_t result_count(const CallFrame& frame) noexcept;
RawBuffer operand(const CallFrame& frame, size_t index) noexcept;
RawBuffer result(const CallFrame& frame, size_t index) noexcept;
bool integer_attribute(const CallFrame& frame, rust::Str name, int64_t& value) noexcept;
rust::Slice<const uint8_t> text_attribute(const CallFrame& frame, rust::Str name) noexcept;

bool stream(const CallFrame& frame, size_t& handle) noexcept;
size_t thread_count(const CallFrame& frame) noexcept;
void schedule(const CallFrame& frame, rust::Box<Job> job) noexcept;

}  // namespace jax_ops
