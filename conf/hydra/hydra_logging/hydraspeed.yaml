# Only other people's sweepers speak, such as Optuna's, which logs its best parameters.
version: 1
disable_existing_loggers: false
handlers:
  console:
    class: logging.StreamHandler
    stream: ext://sys.stdout
root:
  level: WARNING
loggers:
  hydra_plugins:
    level: INFO
    handlers: [console]
    propagate: false
