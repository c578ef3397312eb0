// What the specialized schedule can do beyond a Pipeline, for products whose turns are back to
// back.
//
// Two teams can take the feeds alternately. One multiplies while the other is in its epilogue:
//
//   producer      feed 0 . . . . feed 1 . . . . feed 2 . . . .
//   first team      products 0     epilogue 0     products 2
//   second team                    products 1     epilogue 1
//
// And trailers can follow a feed's last step through the ring. They are tiles that the epilogue
// reads, such as a residual's, which then arrive during the last products and need no LDS of their
// own.
#pragma once

#include "tile/pipeline.h"

namespace rocke::tile {

// Gives the plan a second team. Each has the consumer's threads.
void add_second_team(PipelinePlan& plan);

// How many trailers of this layout a feed can have.
int most_trailers(const PipelinePlan& plan, const SharedLayout& layout);

class SpecializedPipeline : public Pipeline {
 public:
  // They are for the next feed.
  virtual void set_trailers(const SharedLayout& layout, std::vector<Window> windows) = 0;
  // The team may read it from the end of loop() to the end of the feed, or until it releases them.
  virtual SharedTile trailer(int index) const = 0;
  virtual void release_trailers() = 0;

 protected:
  using Pipeline::Pipeline;
};

}  // namespace rocke::tile
