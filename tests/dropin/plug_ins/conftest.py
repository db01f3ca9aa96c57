from tests.dropin.plug_ins.running import models, script

__all__ = ["models", "script"]
