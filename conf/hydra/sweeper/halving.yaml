_target_: hydra_plugins.hydraspeed_plugins.HalvingSweeper
params: null
