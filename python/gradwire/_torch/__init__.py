"""What is particular to torch. Each module uses only those on the lines below its own.

lifecycle, meeting                  starting and stopping
references, streams
calls, serving                      the two ends of a call
requests, pickling, futures, errors
sweep, contexts, saved, replicas    gradients
tensors, agent, options
"""

# Under the drop-in this imports the modules above, so none of them may be half imported by then.
import torch  # noqa: F401
