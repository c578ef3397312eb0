#include <new>

#include "capi/boundary.h"
#include "emulator/emulator.h"
#include "support/system.h"

using namespace rocke;
using namespace rocke::capi;

namespace {

thread_local std::string last_message;
thread_local const char* last_error = "";

rocke_status failed(rocke_status status, const char* message) noexcept {
  try {
    last_message = message;
    last_error = last_message.c_str();
  } catch (const std::bad_alloc&) {
    last_error = "there is no memory for the error's text.";
  }
  return status;
}

}  // namespace

rocke_status capi::record_failure() noexcept {
  try {
    throw;
  } catch (const recipe::NotInBundle& error) {
    return failed(ROCKE_ERROR_NOT_FOUND, error.what());
  } catch (const ValueError& error) {
    return failed(ROCKE_ERROR_VALUE, error.what());
  } catch (const TypeError& error) {
    return failed(ROCKE_ERROR_TYPE, error.what());
  } catch (const DeviceError& error) {
    return failed(ROCKE_ERROR_DEVICE, error.what());
  } catch (const CompileError& error) {
    return failed(ROCKE_ERROR_COMPILE, error.what());
  } catch (const KernelFault& error) {
    return failed(ROCKE_ERROR_KERNEL_FAULT, error.what());
  } catch (const std::bad_alloc&) {
    return failed(ROCKE_ERROR_MEMORY, "the host is out of memory.");
  } catch (const std::exception& error) {
    return failed(ROCKE_ERROR_INTERNAL, error.what());
  } catch (...) {
    return failed(ROCKE_ERROR_INTERNAL, "an exception of an unknown type was thrown.");
  }
}

const char* rocke_version() {
  return version().data();  // NOLINT(bugprone-suspicious-stringview-data-usage): it views a literal
}
int rocke_abi_version() { return ROCKE_ABI_VERSION; }
const char* rocke_last_error() { return last_error; }

const char* rocke_bytes_data(const rocke_bytes* bytes) {
  return bytes ? bytes->contents.c_str() : "";
}
size_t rocke_bytes_size(const rocke_bytes* bytes) { return bytes ? bytes->contents.size() : 0; }
void rocke_bytes_free(rocke_bytes* bytes) { delete bytes; }

rocke_status rocke_bundle_open_file(const char* path, rocke_bundle** bundle) {
  return create(bundle, [&] {
    return std::make_shared<recipe::Bundle>(recipe::Archive::of_file(&required(path, "path")));
  });
}

rocke_status rocke_bundle_open_memory(const void* data, size_t size, rocke_bundle** bundle) {
  return create(bundle, [&] {
    return std::make_shared<recipe::Bundle>(recipe::Archive::of_memory(memory(data, size)));
  });
}

void rocke_bundle_free(rocke_bundle* bundle) { delete bundle; }
