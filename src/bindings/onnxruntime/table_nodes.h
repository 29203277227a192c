#pragma once

// The node of an operator in the table. Its outputs that are on stand for the options that switch
// them, and its other options are attributes.

#include "bindings/onnxruntime/call.h"
#include "schema/table.h"

namespace onepass::ort {

class TableCall final : public table::FrontEnd {
 public:
  explicit TableCall(Call& call) : call_(call), op_(*call.schema().op) {}

  void read(void* inputs, void* options) override;
  void provide(table::Each<const TensorType> types, table::Each<Tensor> outputs) override;
  void run(FunctionRef<const Context&> body) override { call_.run(body); }

 private:
  Call& call_;
  const table::Operator& op_;
};

Schema schema_of(const table::Operator& op);

}  // namespace onepass::ort
