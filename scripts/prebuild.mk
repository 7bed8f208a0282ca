# One target of scripts/prebuilds.js, which sets the variables in lower case. binding.gyp has the
# same definitions for the build that users make.
zstd := vendor/zstd-napi/deps/zstd/lib
zstd_sources := $(wildcard $(addprefix $(zstd)/,common/*.c compress/*.c decompress/*.[cS]))
objects := $(patsubst %,$(work)/%.o,$(notdir $(units) $(zstd_sources)))
probe_objects := $(patsubst %,$(work)/%.o,$(notdir $(probe_units)))
vpath %.cc $(sort $(dir $(units)))
vpath %.c $(sort $(dir $(units) $(zstd_sources)))
vpath %.S $(zstd)/decompress

common := $(flags) -fPIC -fvisibility=hidden -ffunction-sections -fdata-sections -MMD -MP
c_flags := $(common) -DXXH_NAMESPACE=ZSTD_ -DZSTDERRORLIB_VISIBLE= -DZSTDLIB_VISIBLE= -DZSTD_NO_TRACE
cxx_flags := $(common) -std=gnu++20 -Inative -isystem $(zstd) -isystem vendor/node-addon-api \
	-isystem $(node_headers) -DNAPI_VERSION=8 -DNAPI_CPP_EXCEPTIONS -DBUILDING_NODE_EXTENSION \
	-DNODE_ADDON_API_DISABLE_DEPRECATED -DNODE_API_SWALLOW_UNTHROWABLE_EXCEPTIONS

$(work)/tensorkeep.node: $(objects)
$(work)/gpu_probe.node: $(probe_objects)
$(work)/tensorkeep.node $(work)/gpu_probe.node:
	$(LAUNCHER) $(cxx) $(flags) -shared -s -o $@ $^ $(link_flags)

$(work)/%.cc.o: %.cc $(work)/settings scripts/prebuild.mk
	$(LAUNCHER) $(cxx) $(cxx_flags) -c -o $@ $<

$(work)/%.c.o: %.c $(work)/settings scripts/prebuild.mk
	$(LAUNCHER) $(cc) $(c_flags) -c -o $@ $<

$(work)/%.S.o: %.S $(work)/settings scripts/prebuild.mk
	$(LAUNCHER) $(cc) $(c_flags) -c -o $@ $<

-include $(objects:.o=.d) $(probe_objects:.o=.d)
