"""The demo: the whole pipeline on four Meta-World tasks, sized for two CPU cores."""

from django.contrib.auth.models import User
from django.db import transaction

from jobs.launch.launching import launch
from jobs.models import Group, Output
from jobs.params import EXPERT, STEP_MARK, ZERO

BENCHMARK = "metaworld/demo"
DATASET = "demo-data"
POLICY = "demo-policy"
DEMONSTRATIONS_PER_TASK = 130
# Rendering costs most. For the same number of frames, more episodes at a wider stride teach more.
FRAME_STRIDE = 8
TRAINING_STEPS = 4000
TEST_EPISODES_PER_TASK = 20
STRESS_TEST = {"factors": "light:0.5,camera:5,prompt:swap", "episodes": 10}


@transaction.atomic
def queue_demo(owner: User) -> Group | None:
    """Returns None if this home already has the demo."""
    if Output.objects.filter(name__in=[DATASET, POLICY]).exists():
        return None
    group = Group.objects.create(name="Demo")
    collect = {"benchmark": BENCHMARK, "episodes": DEMONSTRATIONS_PER_TASK, "frame_stride": FRAME_STRIDE}
    dataset = launch("collect", collect | {"name": DATASET}, owner=owner, group=group).outputs.get()
    halfway = TRAINING_STEPS // 2
    train = {"dataset": DATASET, "steps": TRAINING_STEPS, "save_every": halfway, "name": POLICY}
    launch("train", train | {"priority": "high"}, owner=owner, group=group)  # or the baselines would take every slot
    for policy in (EXPERT, ZERO, f"{POLICY}{STEP_MARK}{halfway}", POLICY):
        evaluate = {"benchmark": BENCHMARK, "policy": policy, "episodes": TEST_EPISODES_PER_TASK}
        # Every core collects first; the baselines then run beside the training, which takes longest.
        launch("evaluate", evaluate, owner=owner, group=group, after=[dataset])
    launch("stress", STRESS_TEST | {"benchmark": BENCHMARK, "policy": POLICY}, owner=owner, group=group)
    return group
