# Where a script runs. `$(here)/x.py` runs it on this machine, and `$(check_host)/x.py` and
# `$(probe_host)/x.py` on the lab host of that role, if one is set.

python = $(if $(call get,PYTHON),$(call arg,PYTHON),$(call quote,$(KIT)/.venv/$(if $(on_windows),Scripts/python.exe,bin/python)))
scripts = $(call quote,$(KIT)/scripts)
here = $(python) $(scripts)
# `$(install) EXTRA` fills .venv, unless PYTHON= names the user's own environment.
install = $(if $(call get,PYTHON),:,$(call arg,SETUP_PYTHON) $(scripts)/setup_venv.py $(if $(call get,CLUSTER),cluster))

host = --host=$(call arg,$(1)_HOST) $(call opt,--python,$(1)_PYTHON) $(call opt,--dir,$(1)_DIR) \
    $(call opt,--setup,$(1)_SETUP) $(call opt,--ssh-config,SSH_CONFIG)
on = $(if $(call get,$(1)_HOST),$(here)/run_remote.py $(call host,$(1)) -- $(scripts),$(here))
fetched = results$(if $(call get,$(1)_HOST),/$(call arg,$(1)_HOST))

check_host = $(call on,$(CHECK_ON))
check_results = $(call fetched,$(CHECK_ON))
--checked-elsewhere = $(if $(call get,$(CHECK_ON)_HOST)$(filter-out local local:%,$(call get,CLUSTER)),--checked-elsewhere)
--workers = $(call opt,--cluster,CLUSTER) $(call opt,--threads,THREADS) \
    $(if $(call get,$(CHECK_ON)_HOST),$(call opt,--threads,$(CHECK_ON)_THREADS))

probe_host = $(call on,$(PROBE_ON))
probe_results = $(call fetched,$(PROBE_ON))
--target = $(or $(--provider),$(call opt,--provider,TARGET))
--check-ep-dir = $(if $(--provider),$(call opt,--ep-dir,$(CHECK_ON)_EP_DIR))
--ep-dir = $(call opt,--ep-dir,$(PROBE_ON)_EP_DIR)
accelerator_asked = $(call get,$(PROBE_ON)_HOST)$(--ep-dir)$(--target)
--cpu-if-no-npu = $(if $(accelerator_asked),,--cpu-if-no-npu)

--local-ep-dir = $(if $(call get,$(PROBE_ON)_HOST),,$(--ep-dir))
prefixes = $(foreach p,$(patsubst %_HOST,%,$(filter %_HOST,$(.VARIABLES))),$(if $(call get,$(p)_HOST),$(p)))
inspect = $(here)/inspect_host.py $(call host,$(1)) $(call opt,--ep-dir,$(1)_EP_DIR) >/dev/null
# One host that fails does not hide the others.
inspect_each_host = code=0; $(foreach p,$(sort $(prefixes)),$(call inspect,$(p)) || code=2;) exit $$code
