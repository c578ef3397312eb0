// libFuzzer's view of the tuning store: any text opens, and whatever it holds can be used.
#include <algorithm>

#include "dispatch/store.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t capacity);

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t capacity,
                                          unsigned seed) {
  constexpr std::string_view kSample =
      R"({"rocke_tuning":1,"arch":"gfx942","compute_units":304,"device":"d","evidence":"measured",)"
      R"("call":"gemm a=f16[2,8] b=f16[8,4]/[1,8] out=f16[2,4]","results":[["a",1],["b","c"]]})"
      "\n"
      R"({"rocke_tuning":1,"ranker":"gemm","arch":"gfx942","evidence":"modelled","depth":2,)"
      R"("kinds":[],"ranges":{"a":[1,2]},"features":["a","b"],"trees":[[[1,0.5,4],[0,2,3],1,2,3]]})";
  if ((size < kSample.size() / 2 || seed % 2 == 0) && capacity >= kSample.size()) {
    std::ranges::copy(kSample, data);
    size = kSample.size();
  }
  return LLVMFuzzerMutate(data, size, capacity);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const rocke::TuningStore store({reinterpret_cast<const char*>(data), size});
  for (const rocke::Ranker& ranker : store.rankers)
    for (const double value : {0.0, 9.0}) ranker.score({{"a", value}, {"b", 1.0}});
  return 0;
}
