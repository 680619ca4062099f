from support import models
from support.processes import tune, with_plugin


def test_the_first_node_that_differs_is_named_before_any_trial(tmp_path):
    text = """g (float[4,8] x) => (float[4,8] y) {
        a = MatMul(x, w)
        [culprit] b = Sin(a)
        c = Sin(b)
        y = Add(c, a)
    }"""
    path = models.save(tmp_path / "m.onnx", text, w=(8, 8))
    command = tune(tmp_path, path, env=with_plugin("wrong_sine")).finish()
    assert command.status == 2
    assert "'b of node culprit (Sin)'" in command.stderr
    assert "epoch" not in command.stderr and not (tmp_path / "out").exists()
