// A packed quantized matrix, and the list of its possible formats. block.h describes the layout.
#pragma once

#include "activations.h"
#include "integers.h"
#include "mxfp4.h"
#include "q4_0.h"
#include "q4_k.h"
#include "q5_0.h"
#include "q5_k.h"
#include "q6_k.h"
#include "q8_0.h"

struct PackedMatrix {  // Mirrored in library.py.
  char* strips;
  int64_t format, outputs;
  int64_t blocks, block_runs, block_bytes;  // The blocks of one output, and the size of one block.

  int64_t runs() const { return blocks * block_runs; }
  int64_t num_strips() const { return ceil_div(outputs, kLanes); }
  int64_t strip_bytes() const { return blocks * block_bytes * kLanes; }
  char* strip(int64_t index) const { return strips + index * strip_bytes(); }

  // Calls `body` with an object of the matrix's format. The numbers follow FORMATS in kernels/blocks.py.
  template <class Body>
  void with_format(Body body) const {
    switch (format) {
      case 0: return body(Q4_0());
      case 1: return body(Q5_0());
      case 2: return body(Q8_0());
      case 3: return body(Q4_K());
      case 4: return body(Q5_K());
      case 5: return body(Q6_K());
      case 6: return body(Integers<4>());
      case 7: return body(Integers<8>());
      case 8: return body(Mxfp4());
    }
  }
};
