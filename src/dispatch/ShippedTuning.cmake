# Turns the rankers that rocke ships into a string for store.cpp.
set(store "${CMAKE_CURRENT_LIST_DIR}/rankers.jsonl")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${store}")
file(READ "${store}" text)
file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/generated/rankers.inc"
     CONTENT "R\"json(@text@)json\"\n" @ONLY)
