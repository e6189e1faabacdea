// Handlers that join many float32 arrays into one, and part them again.

#include <vector>

#include "handlers.h"

namespace te {
namespace {

// Copies between `whole` and its parts, in the direction that `packing` gives.
template <class Part>
ffi::Error Copy(cudaStream_t stream, const Buffer& whole, size_t parts, Part part, bool packing) {
  std::vector<Segment> segments;
  int64_t offset = 0;
  for (size_t i = 0; i < parts; ++i) {
    const Buffer buffer = part(i);
    if (buffer.element_type() != ffi::F32) return Invalid("only float32 arrays can be packed");
    float *inside = Data<float>(whole) + offset, *outside = Data<float>(buffer);
    const int64_t count = buffer.element_count();
    segments.push_back(packing ? Segment{outside, inside, count} : Segment{inside, outside, count});
    offset += count;
  }
  if (offset != static_cast<int64_t>(whole.element_count())) {
    return Invalid("the parts do not fill the packed array");
  }
  return Checked("copies", LaunchCopies(segments.data(), segments.size(), stream));
}

ffi::Error Pack(cudaStream_t stream, ffi::RemainingArgs parts, Output whole) {
  return Copy(stream, *whole, parts.size(), [&](size_t i) { return *parts.get<Buffer>(i); }, true);
}

ffi::Error Unpack(cudaStream_t stream, Buffer whole, ffi::RemainingRets parts) {
  return Copy(stream, whole, parts.size(), [&](size_t i) { return **parts.get<Buffer>(i); }, false);
}

}  // namespace

TE_DEFINE_HANDLER(kPack, Pack, ffi::Ffi::Bind().Ctx<Stream>().RemainingArgs().Ret<Buffer>());
TE_DEFINE_HANDLER(kUnpack, Unpack, ffi::Ffi::Bind().Ctx<Stream>().Arg<Buffer>().RemainingRets());

}  // namespace te
