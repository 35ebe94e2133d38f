# The options of scheme, fading, path_loss, power_rule, encoder and the groups from selection to privacy, and the keys of
# link and channel, are derived from the code, in floa_flower/experiment/config/options.py.
defaults:
  - _self_
  - radio
  - scheme: paa
  - dataset: digits
  - partition: iid
  - model: mlp
  - optimizer: sgd
  - schedule: constant
  - loss: cross_entropy
  - metrics: null
  - algorithm: local_sgd
  - strategy: fedavg
  - transform: null
  - fading: rayleigh
  - path_loss: null
  - power_rule: null
  - encoder: null
  - selection: random
  - computing: free
  - downlink: free
  - attack: none
  - defense: none
  - interference: none
  - privacy: none
  - link: paper
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0
rounds: 100
devices: null # 10 under `floa`, or the data's count with partition=natural; every connected node under `flwr run`
devices_per_round: null # all
deadline_s: null # a device that computes for longer does not transmit
evaluate_every: 1 # rounds; the last round is always evaluated
evaluate_devices: false # true adds worst_device_accuracy, and each device's accuracy in devices.csv
stop_at_accuracy: null
hold: 1 # consecutive evaluations that must reach stop_at_accuracy
validation: 0.0 # the fraction of the training data to evaluate on instead of the test set
task: null # classification or regression; null follows the loss and the labels
send_frozen: false # true also sends the parameters that have requires_grad=False
uint8_inputs: null # pixels or numbers, for a model that cannot take uint8; null infers it from the largest input
statistics: exact # analog adds normalization statistics up in the air, instead of sending them as side information
optimize_bypassing: null # true lets the server's optimizer step normalization statistics, as stock Flower does
schedule_scales_vote: true # false keeps a majority vote's step constant under a schedule

training:
  learning_rate: 0.1
  epochs: 1
  steps: null # a number of local steps, instead of epochs
  batch_size: 32 # null is the full batch
  momentum: 0.0
  weight_decay: 0.0

backend: batched # or flower, which trains each device in a ClientApp, through messages
cohort_memory_mb: null # for the devices that train at once; null is 32 on a CPU, and a quarter of a GPU's memory
device: auto # auto, cpu or cuda
precision: float32 # or bfloat16
workers: null # processes under `floa`; null is one for each core
round_timeout_s: 3600 # how long `flwr run` waits for replies
output_dir: null # a new directory under outputs/, or under multirun/ for a sweep
resume: null # the directory of a run or sweep to resume, or a checkpoint

# An experiment sets these keys, and each scheme, link or partition that has such a parameter inherits it.
esn0_db: null
zeros: coin
shards_per_device: 2
conventions:
  keep_limit: true
  free_side_information: null
  block_symbols: null

transform: null
metrics: null
path_loss: null
power_rule: null
encoder: null

hydra:
  output_subdir: null
  run:
    dir: .
  job:
    name: floa
    chdir: false
  help:
    template: |
      floa: over-the-air federated learning on Flower

        floa scheme=iaa scheme.cutoff=0.1 rounds=50    one run
        floa -m scheme=paa,baa link.snr_db=-10,0       a sweep
        floa resume=outputs/RUN rounds=150             continue a run or a sweep
        floa-report multirun/SWEEP                     plots and a table
        floa-tune scheme=paa,baa --minimize symbols    a tuned leaderboard
        floa-error scheme=paa,baa link.snr_db=-10,0    error curves, with no training

      Choose from a group with group=option:

      $APP_CONFIG_GROUPS
      Set any value with key=value. A link setting that is null keeps its default:

      $CONFIG
