# @package _global_
# A phone in an urban cell.
defaults:
  - override /path_loss: urban
  - override /computing: phone
  - override /downlink: digital

link:
  name: cell
  power_dbm: 23.0
  noise_dbm_per_hz: -174.0
  noise_figure_db: 5.0
  bandwidth_hz: 1.0e+6
  circuit_mw: 100.0
  block_symbols: 1
  pilot_symbols: 1.0
  free_side_information: false
