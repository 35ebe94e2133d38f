_target_: flwr.serverapp.strategy.FedProx
proximal_mu: 0.01
