"""Rate-distortion functions, and floors under the risk. Rates are in nats."""

from jaxcode.rate_distortion._blahut_arimoto import Channel, blahut_arimoto
from jaxcode.rate_distortion._distortion_rate import distortion_rate
from jaxcode.rate_distortion._floors import Floor, Floors, floors

__all__ = ["Channel", "Floor", "Floors", "blahut_arimoto", "distortion_rate", "floors"]
