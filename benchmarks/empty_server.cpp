// gRPC C++ answering every unary call with the bytes of a file, from one completion queue.

#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/grpcpp.h>

#include <cstdio>
#include <fstream>
#include <iterator>
#include <string>

namespace {

struct Call {
  enum class Step { accepting, reading, finishing } step = Step::accepting;
  grpc::GenericServerContext context;
  grpc::GenericServerAsyncReaderWriter stream{&context};
  grpc::ByteBuffer request;
};

}  // namespace

int main(int, char** arguments) {
  std::ifstream file(arguments[1], std::ios::binary);
  const grpc::Slice reply(std::string(std::istreambuf_iterator<char>(file), {}));
  grpc::AsyncGenericService service;
  grpc::ServerBuilder builder;
  int port = 0;
  builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port);
  builder.RegisterAsyncGenericService(&service);
  const auto queue = builder.AddCompletionQueue();
  const auto server = builder.BuildAndStart();
  const auto accept = [&] {
    auto* call = new Call;
    service.RequestCall(&call->context, &call->stream, queue.get(), queue.get(), call);
  };
  for (int i = 0; i < 128; ++i) accept();
  std::printf("serving on 127.0.0.1:%d (gRPC C++ %s)\n", port, grpc::Version().c_str());
  std::fflush(stdout);
  void* tag = nullptr;
  for (bool ok = false; queue->Next(&tag, &ok);) {
    auto* call = static_cast<Call*>(tag);
    if (!ok || call->step == Call::Step::finishing) {
      delete call;
    } else if (call->step == Call::Step::accepting) {
      accept();
      call->step = Call::Step::reading;
      call->stream.Read(&call->request, call);
    } else {
      call->step = Call::Step::finishing;
      call->stream.WriteAndFinish(grpc::ByteBuffer(&reply, 1), {}, grpc::Status::OK, call);
    }
  }
}
