"""A study on Optuna's own threads, whose trials seed themselves."""

import optuna
import torch

REQUESTS = 12
optuna.logging.set_verbosity(optuna.logging.ERROR)


def set_up():
    def objective(trial):
        torch.manual_seed(trial.number)
        model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Dropout(0.1), torch.nn.Linear(64, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.001 * (1 + trial.number))
        for _ in range(50):
            optimizer.zero_grad()
            (loss := (model(torch.randn(32, 8)) - 1).square().mean()).backward()
            optimizer.step()
        return loss.item()

    return objective


def all_of(objective, threads):
    (study := optuna.create_study()).optimize(objective, n_trials=REQUESTS, n_jobs=threads)
    return [trial.value for trial in study.trials]
