#include "recorder.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "driver.h"
#include "launcher.h"
#include "program.h"
#include "record_api.h"

namespace nuvec {
namespace {

namespace ffi = xla::ffi;

void Check(const XLA_FFI_Api* api, XLA_FFI_Error* error) {
  if (!error) return;
  const std::string message = ffi::internal::GetErrorMessage(api, error);
  ffi::internal::DestroyError(api, error);
  throw std::runtime_error(message);
}

record::Frame& FrameOf(const ffi::Context& context) {
  record::Search search = {sizeof search, nullptr, context.ctx(), record::kExtensionType, nullptr};
  Check(context.api(),
        reinterpret_cast<const record::FfiApi*>(context.api())->find_extension(&search));
  if (!search.found) throw std::runtime_error("XLA gave no graph to record into");
  return *search.found->frame;
}

// XLA knows a cubin by its address, and loads it once for each.
const std::string& LastingCopy(const Kernel& kernel) {
  static std::mutex mutex;
  static auto& cubins = *new std::map<std::array<int64_t, 2>, std::string>;
  const std::lock_guard lock(mutex);
  return cubins.try_emplace(kernel.digest, kernel.cubin).first->second;
}

XLA_FFI_Error* RecordLaunch(const Launch& launch, int64_t index, record::Frame& frame) {
  const record::Value argument = {launch.argument, int64_t(launch.argument_bytes),
                                  record::kByValue};
  const record::Values arguments = {&argument, 1};
  if (frame.action != record::kCreate) {
    return frame.api->update_launch(frame.context, frame.commands[index], &arguments);
  }
  record::Sizes sizes = {{int32_t(launch.blocks), 1, 1}, {int32_t(launch.threads), 1, 1}, {}};
  if (launch.cluster > 1) {
    sizes.cluster[0] = launch.cluster, sizes.cluster[1] = sizes.cluster[2] = 1;
  }
  const std::string &cubin = LastingCopy(launch.kernel), name(launch.kernel.name);
  const bool follows_a_step = index > 0;
  *frame.command_count = index + 1;
  return frame.api->create_launch(frame.context, name.c_str(), cubin.data(), cubin.size(),
                                  record::kCubin, sizes, launch.shared_bytes, launch.starts_early,
                                  &arguments, &frame.commands[index - follows_a_step],
                                  follows_a_step, &frame.commands[index]);
}

ffi::Error Record(ffi::Context context, int32_t ordinal, ffi::RemainingArgs operands,
                  ffi::RemainingRets results, ffi::Dictionary attributes) {
  return Reporting([&] {
    const std::vector<Step> steps = ReadProgram(attributes, operands, results);
    const int64_t count = steps.size();
    record::Frame& frame = FrameOf(context);
    const auto is_launch = [](const Step& step) { return std::holds_alternative<Launch>(step); };
    if (!count || count > frame.most_commands ||
        !std::all_of(steps.begin(), steps.end(), is_launch)) {
      return Check(context.api(), frame.api->request_stream_capture(frame.context));
    }
    for (int64_t index = 0; index < count; ++index) {
      const Launch& launch = std::get<Launch>(steps[index]);
      RequireArchitecture(DeviceAt(ordinal), launch.kernel);
      Check(context.api(), RecordLaunch(launch, index, frame));
    }
  });
}

XLA_FFI_Error* RecordHandler(XLA_FFI_CallFrame* frame) {
  static auto* const handler = ffi::Ffi::Bind<ffi::ExecutionStage{record::kStage}>()
                                   .Ctx<ffi::Context>()
                                   .Ctx<ffi::DeviceOrdinal>()
                                   .RemainingArgs()
                                   .RemainingRets()
                                   .Attrs()
                                   .To(Record)
                                   .release();
  return handler->Call(frame);
}

std::vector<std::string> targets_to_register;

// XLA calls a handler to ask for its version, before it registers it.
XLA_FFI_Error* Registrar(XLA_FFI_CallFrame* frame) {
  for (const std::string& target : targets_to_register) {
    record::Registration registration = {};
    registration.struct_size = XLA_FFI_STRUCT_SIZE(record::Registration, traits);
    registration.name = {target.data(), target.size()}, registration.platform = {"CUDA", 4};
    registration.execute = LaunchHandler, registration.record = RecordHandler;
    auto* const arguments = reinterpret_cast<XLA_FFI_Handler_Register_Args*>(&registration);
    if (XLA_FFI_Error* error = frame->api->XLA_FFI_Handler_Register(arguments)) return error;
  }
  return LaunchHandler(frame);
}

}  // namespace

XLA_FFI_Handler* RegistrarOf(std::vector<std::string> targets) {
  targets_to_register = std::move(targets);
  return Registrar;
}

}  // namespace nuvec
