"""The devices that the loader lists, and what each can do."""

import functools
from typing import Any

import kernelry as kr
import kernelry_portable as kp
from kernelry_vulkan.driver.functions import (
    Functions,
    enabling,
    extensions_of,
    functions_of,
    listed,
    made,
)
from kernelry_vulkan.driver.structures import chain, new

_VERSION = 1 << 22 | 2 << 12  # Vulkan 1.2.
_KINDS = {2: kp.DeviceKind.DISCRETE, 4: kp.DeviceKind.EMULATED}
_LISTS_PORTABILITY = "VK_KHR_portability_enumeration"
PORTABILITY = "VK_KHR_portability_subset"

# The structures of features and of properties that we read, and the extension that has each.
FEATURE_STRUCTURES = {
    "Vulkan11Features": None,
    "Vulkan12Features": None,
    "SubgroupSizeControlFeatures": "VK_EXT_subgroup_size_control",
    "ShaderIntegerDotProductFeatures": "VK_KHR_shader_integer_dot_product",
    "ShaderAtomicFloatFeaturesEXT": "VK_EXT_shader_atomic_float",
    "CooperativeMatrixFeaturesKHR": "VK_KHR_cooperative_matrix",
    "ShaderBfloat16FeaturesKHR": "VK_KHR_shader_bfloat16",
}
_PROPERTY_STRUCTURES = {
    "Vulkan11Properties": None,
    "DriverProperties": None,
    "FloatControlsProperties": None,
    "SubgroupSizeControlProperties": "VK_EXT_subgroup_size_control",
    "Maintenance4Properties": "VK_KHR_maintenance4",
    "CooperativeMatrixPropertiesKHR": "VK_KHR_cooperative_matrix",
    "ShaderSMBuiltinsPropertiesNV": "VK_NV_shader_sm_builtins",
    "ShaderCoreProperties2AMD": "VK_AMD_shader_core_properties2",
}


class Adapter:
    """A physical device.

    Attributes:
        facts: Its features, limits and other properties by Vulkan's names, as far as it has them.
    """

    def __init__(self, vk: Functions, handle: int) -> None:
        self.vk, self.handle = vk, handle
        properties = new("PhysicalDeviceProperties")
        vk.GetPhysicalDeviceProperties(handle, properties)
        self.facts = _fields_of(properties, properties.limits)
        kind = _KINDS.get(properties.deviceType, kp.DeviceKind.INTEGRATED)
        self.entry = kp.Device(properties.deviceName.decode(errors="replace"), kind)
        self.extensions: set[str] = set()
        if properties.apiVersion >= _VERSION:
            self.extensions = extensions_of(vk.EnumerateDeviceExtensionProperties, handle)
            features, others = new("PhysicalDeviceFeatures2"), self._offered(FEATURE_STRUCTURES)
            vk.GetPhysicalDeviceFeatures2(handle, chain(features, *others))
            more = [new("PhysicalDeviceProperties2"), *self._offered(_PROPERTY_STRUCTURES)]
            vk.GetPhysicalDeviceProperties2(handle, chain(*more))
            self.facts |= _fields_of(features.features, *others, *more)

    def _offered(self, structures: dict[str, str | None]) -> list[Any]:
        return [
            new(f"PhysicalDevice{name}")
            for name, extension in structures.items()
            if extension is None or extension in self.extensions
        ]

    def queue_families(self) -> list[Any]:
        function = self.vk.GetPhysicalDeviceQueueFamilyProperties
        return listed(function, "QueueFamilyProperties", self.handle)

    def matrix_shapes(self) -> list[Any]:
        function = self.vk.GetPhysicalDeviceCooperativeMatrixPropertiesKHR
        return listed(function, "CooperativeMatrixPropertiesKHR", self.handle)

    def memory_types(self) -> list[tuple[int, int]]:
        """Return the flags of each type of memory, and the bytes of its heap."""
        found = new("PhysicalDeviceMemoryProperties")
        self.vk.GetPhysicalDeviceMemoryProperties(self.handle, found)
        types = found.memoryTypes[: found.memoryTypeCount]
        return [(each.propertyFlags, found.memoryHeaps[each.heapIndex].size) for each in types]


def _fields_of(*structures: Any) -> dict[str, Any]:
    return {name: getattr(each, name) for each in structures for name, _ in each._fields_}


@functools.cache
def _instance() -> tuple[Functions, int]:
    """The process keeps one instance: destroying the last would unload the drivers."""
    loader = functions_of(None)
    # The loader hides MoltenVK, which is not wholly conformant, from those who don't ask.
    wanted = {_LISTS_PORTABILITY} & extensions_of(loader.EnumerateInstanceExtensionProperties)
    application = new("ApplicationInfo", apiVersion=_VERSION)
    info = new(
        "InstanceCreateInfo", flags=len(wanted), pApplicationInfo=application, **enabling(wanted)
    )
    handle = made(loader.CreateInstance, info, None, of="pointer")
    return functions_of(handle), handle


def list_adapters() -> list[Adapter]:
    """Return the devices that can run the backend, or raise `BackendError` if there is none."""
    try:
        vk, instance = _instance()
        handles = listed(vk.EnumeratePhysicalDevices, "pointer", instance)
    except kr.BackendError as error:
        raise kr.BackendError(f"found no Vulkan driver: {error}") from None
    adapters = [Adapter(vk, handle) for handle in handles]
    if usable := [each for each in adapters if each.facts.get("bufferDeviceAddress")]:
        return usable
    names = ", ".join(each.entry.name for each in adapters) or "none"
    raise kr.BackendError(f"no device has Vulkan 1.2 with buffer addresses; the devices: {names}")
