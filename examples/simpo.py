"""SimPO (Meng et al., 2024): preferences without a reference model. From this folder:

python -m hydraspeed train experiment=chat task._target_=simpo.SimPO task.path=pairs.jsonl
"""

from torch.nn.functional import logsigmoid

from hydraspeed import hf


class SimPO(hf.PairTask):
    def __init__(self, beta=2.0, gamma=1.0, **keys):
        super().__init__(**keys)
        self.beta, self.gamma = beta, gamma

    def losses(self, model, batch):
        answers = self.log_probs(model, batch)
        chosen, rejected = (answers.sums / answers.lengths).view(-1, 2).T
        return {"simpo": -logsigmoid(self.beta * (chosen - rejected) - self.gamma).sum(), **answers.losses}
