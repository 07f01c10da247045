"""Two deposits lose one. The token in stress.json names this file's lines, so leave its functions as they are."""

from types import SimpleNamespace


def deposit(account):
    account.balance += 1


def scenario(trial):
    trial.explore(
        deposit, deposit, setup=lambda: SimpleNamespace(balance=0), check=lambda account: account.balance == 2
    )
