"""enable in the libraries that convert cannot reach. Each test needs its package, which no extra installs."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from namesakes import kernel_runs

import fused_rnn

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


def assert_trains_alike(train, switch=fused_rnn.enable):
    """`train` returns tensors that depend on its training. Adam amplifies rounding a little."""
    with kernel_runs() as runs:
        expected = train()
    assert not runs
    with switch(), kernel_runs() as runs:
        actual = train()
    assert runs
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("cell_type", ["LSTM", "GRU"])
def test_pytorch_forecasting(cell_type):
    forecasting = pytest.importorskip("pytorch_forecasting")
    import lightning
    import pandas

    rows = [(s, t, np.sin(t / 3 + s)) for s in range(4) for t in range(40)]
    data = forecasting.TimeSeriesDataSet(
        pandas.DataFrame(rows, columns=["series", "time", "value"]),
        time_idx="time",
        target="value",
        group_ids=["series"],
        min_encoder_length=4,  # so that it packs
        max_encoder_length=12,
        max_prediction_length=3,
        time_varying_unknown_reals=["value"],
    )

    def train():
        lightning.seed_everything(0)
        model = forecasting.RecurrentNetwork.from_dataset(data, cell_type=cell_type, learning_rate=0.01)
        with pytest.warns(UserWarning, match=f"skips {cell_type}, a subclass"):
            fused_rnn.convert(model)
        trainer = lightning.Trainer(max_steps=5, enable_checkpointing=False, **QUIET)
        trainer.fit(model, data.to_dataloader(batch_size=16))
        batch, _ = next(iter(data.to_dataloader(train=False, batch_size=16)))
        return model.eval()(batch).prediction, model.rnn.state_dict()

    assert_trains_alike(train)


def test_gluonts(tmp_path, monkeypatch):
    models = pytest.importorskip("gluonts.torch")
    import lightning
    import pandas

    monkeypatch.chdir(tmp_path)  # for its checkpoints
    start = pandas.Period("2020-01-01", "D")
    data = [{"start": start, "target": np.sin(np.arange(120, dtype="float32") / 3 + s)} for s in range(4)]

    def train():
        lightning.seed_everything(0)
        estimator = models.DeepAREstimator(
            "D", 5, lags_seq=[1, 7], num_batches_per_epoch=5, trainer_kwargs={"max_epochs": 1, **QUIET}
        )
        predictor = estimator.train(data)
        return predictor.prediction_net.state_dict(), [f.samples for f in predictor.predict(data)]

    assert_trains_alike(train)


@pytest.fixture
def train_ppo(tmp_path):
    contrib = pytest.importorskip("sb3_contrib")

    def train():
        settings = {"n_steps": 64, "batch_size": 32, "n_epochs": 2, "seed": 0, "device": "cpu"}
        sizes = {"lstm_hidden_size": 32, "n_lstm_layers": 2}
        model = contrib.RecurrentPPO("MlpLstmPolicy", "CartPole-v1", policy_kwargs=sizes, **settings)
        model.learn(128).save(tmp_path / "ppo")
        loaded = contrib.RecurrentPPO.load(tmp_path / "ppo", device="cpu")  # builds the policy anew
        with kernel_runs() as runs:
            _, state = loaded.predict(np.ones(4, "float32"), deterministic=True)
        is_fused.append(bool(runs))
        return loaded.policy.state_dict(), state

    is_fused = []
    yield train
    assert is_fused == [False, True]


def test_stable_baselines3(train_ppo):
    assert_trains_alike(train_ppo)


def test_the_manual_s_policy_on_reset(train_ppo):
    from unittest import mock

    from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy

    page = (Path(__file__).parents[2] / "docs/pytorch.md").read_text(encoding="utf-8")
    names = {"fused_rnn": fused_rnn}
    exec(re.search(r"^def process_sequence.*?^```", page, re.DOTALL | re.MULTILINE)[0].rstrip("`"), names)
    ours = staticmethod(names["process_sequence"])
    assert_trains_alike(
        train_ppo, lambda: mock.patch.object(RecurrentActorCriticPolicy, "_process_sequence", ours)
    )
