/* A stand-in for comgr 3, which checks the numbers that version gave its enumerations.
   Its "executable" is the source, then the actions that it ran. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static char data[1 << 16];
static size_t size;
static int language, made;

#define CREATE(name)                       \
  int amd_comgr_##name(uint64_t* handle) { \
    *handle = 1;                           \
    return 0;                              \
  }
#define IGNORE(name) \
  int amd_comgr_##name(void) { return 0; }
// clang-format off
CREATE(create_action_info)
CREATE(create_data_set)
IGNORE(destroy_action_info)
IGNORE(destroy_data_set)
IGNORE(release_data)
IGNORE(data_set_add)
IGNORE(action_info_set_isa_name)
IGNORE(action_info_set_logging)
IGNORE(action_info_set_option_list)
IGNORE(set_data_name)
IGNORE(create_data)
IGNORE(action_data_get_data)
// clang-format on

void amd_comgr_get_version(size_t* major, size_t* minor) {
  *major = (size_t)atoi(getenv("FAKE_COMGR_MAJOR"));
  *minor = 0;
}

int amd_comgr_action_info_set_language(uint64_t info, int given) {
  language = given;
  return 0;
}

int amd_comgr_set_data(uint64_t datum, size_t bytes, const char* from) {
  memcpy(data, from, size = bytes);
  return 0;
}

int amd_comgr_do_action(int action) {
  made = action == 0     ? 1
         : language != 4 ? 5
         : action == 2   ? 6
         : action == 4   ? 7
         : action == 7   ? 8
                         : 5;
  if (made == 1)
    size = (size_t)sprintf(data, "rocke_llvm \"%s.0.0git\"", getenv("FAKE_COMGR_LLVM"));
  if (made == 5) size = (size_t)sprintf(data, "no such action or language");
  if (made > 5) data[size++] = (char)('0' + action);
  return made == 5;
}

int amd_comgr_action_data_count(uint64_t set, int kind, size_t* count) {
  *count = kind == made;
  return 0;
}

int amd_comgr_get_data(uint64_t datum, size_t* bytes, char* to) {
  if (to) memcpy(to, data, size);
  *bytes = size;
  return 0;
}
