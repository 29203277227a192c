// Runs a quantized text encoder from C, with no Python, and prints the start of its first output.
//
// Usage: embed LIBRARY MODEL TOKEN..., where LIBRARY is the path that `onepass info` prints.

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "onnxruntime_c_api.h"

enum { kMostTokens = 512, kMostInputs = 3, kShown = 8 };

static const OrtApi* ort;

static void fail(const char* cause) {
  fprintf(stderr, "embed: %s\n", cause);
  exit(EXIT_FAILURE);  // NOLINT(concurrency-mt-unsafe)
}

static void check(OrtStatus* status) {
  if (status != NULL) fail(ort->GetErrorMessage(status));
}

static OrtSession* open_model(const OrtEnv* env, const char* library, const char* model) {
  OrtSessionOptions* options = NULL;
  OrtSession* session = NULL;
  check(ort->CreateSessionOptions(&options));
  // This is the only line that a model from `onepass quantize` adds.
  check(ort->RegisterCustomOpsLibrary_V2(options, library));
  check(ort->CreateSession(env, model, options, &session));
  ort->ReleaseSessionOptions(options);
  return session;
}

/// One sequence with no padding. Any input but the tokens and their mask is zeros.
static OrtValue* make_input(OrtAllocator* allocator, const char* name, char** tokens, int count) {
  const int64_t shape[] = {1, count};
  OrtValue* value = NULL;
  int64_t* data = NULL;
  check(ort->CreateTensorAsOrtValue(allocator, shape, 2, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64,
                                    &value));
  check(ort->GetTensorMutableData(value, (void**)&data));
  for (int i = 0; i < count; ++i) {
    char* end = NULL;
    const int64_t token = strtoll(tokens[i], &end, 10);
    if (end == tokens[i] || *end != '\0') fail("a token must be an integer");
    data[i] = strcmp(name, "input_ids") == 0 ? token : strcmp(name, "attention_mask") == 0;
  }
  return value;
}

static void print_start(OrtValue* result) {
  OrtTensorTypeAndShapeInfo* info = NULL;
  ONNXTensorElementDataType type = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
  size_t count = 0;
  float* values = NULL;
  check(ort->GetTensorTypeAndShape(result, &info));
  check(ort->GetTensorElementType(info, &type));
  check(ort->GetTensorShapeElementCount(info, &count));
  ort->ReleaseTensorTypeAndShapeInfo(info);
  if (type != ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT) fail("the first output must be float32");
  check(ort->GetTensorMutableData(result, (void**)&values));
  for (size_t i = 0; i < count && i < kShown; ++i) printf("%.9g\n", values[i]);
}

int main(int argc, char** argv) {
  if (argc < 4 || argc > 3 + kMostTokens) fail("give LIBRARY, MODEL and 1 to 512 tokens");
  ort = OrtGetApiBase()->GetApi(23);
  if (ort == NULL) fail("onepass needs ONNX Runtime 1.23 or later");
  OrtEnv* env = NULL;
  OrtAllocator* allocator = NULL;
  check(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "embed", &env));
  check(ort->GetAllocatorWithDefaultOptions(&allocator));
  OrtSession* session = open_model(env, argv[1], argv[2]);

  size_t count = 0;
  char* names[kMostInputs];
  OrtValue* inputs[kMostInputs];
  check(ort->SessionGetInputCount(session, &count));
  if (count > kMostInputs) fail("the model must have at most three inputs");
  for (size_t i = 0; i < count; ++i) {
    check(ort->SessionGetInputName(session, i, allocator, &names[i]));
    inputs[i] = make_input(allocator, names[i], argv + 3, argc - 3);
  }
  char* output = NULL;
  OrtValue* result = NULL;
  check(ort->SessionGetOutputName(session, 0, allocator, &output));
  check(ort->Run(session, NULL, (const char* const*)names, (const OrtValue* const*)inputs, count,
                 (const char* const*)&output, 1, &result));
  print_start(result);

  ort->ReleaseValue(result);
  check(ort->AllocatorFree(allocator, output));
  for (size_t i = 0; i < count; ++i) {
    ort->ReleaseValue(inputs[i]);
    check(ort->AllocatorFree(allocator, names[i]));
  }
  ort->ReleaseSession(session);
  ort->ReleaseEnv(env);
  return EXIT_SUCCESS;
}
