# Only the type checker reads this file, so it checks each worker call and the front end still never imports torch.
from finetune_engine.worker.operations import Operations

class OperationsProxy(Operations): ...
