/* What every rocke library has: statuses, error text, the version, and opening a bundle.
 *
 * A function that can fail returns a status, and on failure sets each handle that it would have
 * made to NULL. Handles may be shared between threads and freed in any order; only a builder
 * belongs to one thread at a time. Freeing NULL does nothing. Strings end with a zero byte. */
#ifndef ROCKE_BASE_H
#define ROCKE_BASE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-use-using, readability-identifier-naming) */

/* The number in the SONAME. It changes only when a program built earlier would break. */
#define ROCKE_ABI_VERSION 1

typedef enum rocke_status {
  ROCKE_OK = 0,
  ROCKE_ERROR_VALUE = 1,        /* a bad value, or a damaged file */
  ROCKE_ERROR_TYPE = 2,         /* an element type, option or argument of the wrong kind */
  ROCKE_ERROR_NOT_FOUND = 3,    /* the bundle lacks the key, the target or the kernel */
  ROCKE_ERROR_DEVICE = 4,       /* a driver or GPU is missing, or reported a failure */
  ROCKE_ERROR_COMPILE = 5,      /* the compiler or linker refused its input */
  ROCKE_ERROR_KERNEL_FAULT = 6, /* a finding of the emulator's sanitizer */
  ROCKE_ERROR_MEMORY = 7,       /* the host is out of memory */
  ROCKE_ERROR_INTERNAL = 8      /* a fault in rocke */
} rocke_status;

/* Such as "0.1.0". */
const char* rocke_version(void);
int rocke_abi_version(void);

/* The message of this thread's latest failure. It lasts until the thread's next one. */
const char* rocke_last_error(void);

/* Text or a binary that the library made. A zero byte follows it, which its size leaves out. */
typedef struct rocke_bytes rocke_bytes;
const char* rocke_bytes_data(const rocke_bytes* bytes);
size_t rocke_bytes_size(const rocke_bytes* bytes);
void rocke_bytes_free(rocke_bytes* bytes);

/* An indexed file of kernels, recipes and code objects. Opening it reads only its header. */
typedef struct rocke_bundle rocke_bundle;
rocke_status rocke_bundle_open_file(const char* path, rocke_bundle** bundle);
/* The memory is not copied. It must outlive the bundle and the ops made from it. */
rocke_status rocke_bundle_open_memory(const void* data, size_t size, rocke_bundle** bundle);
void rocke_bundle_free(rocke_bundle* bundle);

/* NOLINTEND(modernize-use-using, readability-identifier-naming) */

#ifdef __cplusplus
}
#endif
#endif
