# rocke_gzipped(<variable> <text>) gives a C++ string literal of the text in gzip's format, which
# support/gunzip.h reads. Tables would otherwise be a tenth of librocke_runtime.so.
function(rocke_gzipped variable text)
  set(file "${PROJECT_BINARY_DIR}/generated/embedded")
  file(WRITE "${file}" "${text}")
  file(ARCHIVE_CREATE OUTPUT "${file}.gz" PATHS "${file}" FORMAT raw COMPRESSION GZip
       COMPRESSION_LEVEL 9)
  file(READ "${file}.gz" bytes HEX OFFSET 8)
  # The header gets no time, so that each build is the same.
  string(REGEX REPLACE ".." "\\\\x\\0" bytes "1f8b080000000000${bytes}")
  set(${variable} "\"${bytes}\"sv" PARENT_SCOPE)
endfunction()
