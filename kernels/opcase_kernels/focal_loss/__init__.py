"""The sigmoid focal loss and its gradient."""

import opcase

opcase.family(__name__, ["focal_loss_sigmoid_forward", "focal_loss_sigmoid_backward"])
