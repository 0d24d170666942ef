import re

from examples import train


def test_each_optimizer_learns_the_digits(capsys, unpolished):
    train.main()
    out, progress_bar = capsys.readouterr()
    accuracies = re.findall(r"([\d.]+)%", out)
    assert not progress_bar
    assert len(accuracies) == 3
    assert min(map(float, accuracies)) >= 96
