# Where a script runs. `$(here)/x.py` runs it on this machine, and `$(check_host)/x.py` and
# `$(probe_host)/x.py` on the lab host of that role, if one is set.

python = $(if $(call get,PYTHON),$(call arg,PYTHON),$(call quote,$(KIT)/.venv/$(if $(on_windows),Scripts/python.exe,bin/python)))
scripts = $(call quote,$(KIT)/scripts)
here = $(python) $(scripts)
# `$(install) EXTRA` fills .venv, unless PYTHON= names the user's own environment.
install = $(if $(call get,PYTHON),:,$(call arg,SETUP_PYTHON) $(scripts)/setup_venv.py $(if $(call get,CLUSTER),cluster))

# PyTorch reads these.
ifneq ($(call get,THREADS),)
export OMP_NUM_THREADS := $(call get,THREADS)
export MKL_NUM_THREADS := $(call get,THREADS)
endif

check_on = $(call get,CHECK_ON)
probe_on = $(call get,PROBE_ON)
host = --host=$(call arg,$(1)_HOST) $(call opt,--python,$(1)_PYTHON) $(call opt,--dir,$(1)_DIR) \
    $(call opt,--setup,$(1)_SETUP) $(call opt,--ssh-config,SSH_CONFIG)
on = $(if $(call get,$(1)_HOST),$(here)/run_remote.py $(call host,$(1)) -- $(scripts),$(here))
fetched = results$(if $(call get,$(1)_HOST),/$(call arg,$(1)_HOST))

check_host = $(call on,$(check_on))
--its-host = $(if $(call get,$(check_on)_HOST),$(call host,$(check_on)))
check_results = $(call fetched,$(check_on))
--checked-elsewhere = $(if $(call get,$(check_on)_HOST)$(filter-out local local:%,$(call get,CLUSTER)),--checked-elsewhere)
--workers = $(call opt,--cluster,CLUSTER) $(--threads) \
    $(if $(call get,$(check_on)_HOST),$(call opt,--threads,$(check_on)_THREADS))

probe_host = $(call on,$(probe_on))
probe_results = $(call fetched,$(probe_on))
--target = $(or $(--provider),$(call opt,--provider,TARGET))
--check-ep-dir = $(if $(--provider),$(call opt,--ep-dir,$(check_on)_EP_DIR))
--ep-dir = $(call opt,--ep-dir,$(probe_on)_EP_DIR)
accelerator_asked = $(call get,$(probe_on)_HOST)$(--ep-dir)$(--target)
--cpu-if-no-npu = $(if $(accelerator_asked),,--cpu-if-no-npu)

--local-ep-dir = $(if $(call get,$(probe_on)_HOST),,$(--ep-dir))
prefixes = $(foreach p,$(patsubst %_HOST,%,$(filter %_HOST,$(.VARIABLES))),$(if $(call get,$(p)_HOST),$(p)))
inspect = $(here)/inspect_host.py $(call host,$(1)) $(call opt,--ep-dir,$(1)_EP_DIR) >/dev/null
# One host that fails does not hide the others.
inspect_each_host = code=0; $(foreach p,$(sort $(prefixes)),$(call inspect,$(p)) || code=2;) exit $$code
