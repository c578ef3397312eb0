# Writes OUTPUT, which defines source_digest() of recipe/stamp.h, from the files SOURCES.
set(hashes "")
foreach(source IN LISTS SOURCES)
  file(SHA256 "${source}" hash)
  string(APPEND hashes "${hash}")
endforeach()
string(SHA256 digest "${hashes}")
file(WRITE "${OUTPUT}" "#include \"recipe/stamp.h\"\n"
     "std::string_view rocke::recipe::source_digest() { return \"${digest}\"; }\n")
