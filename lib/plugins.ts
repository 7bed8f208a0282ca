// Fills the core's plugins. Each entry point that opens or saves anything imports this file.

import { lazily } from './base/plugin.js';
import { parsers } from './checkpoint/open.js';
import { Device, knownDevices, warnThatPinningWasRefused } from './devices/device.js';
import { allocateOnDevices } from './devices/device-tensor.js';
import { Sharding, shardingOn } from './devices/mesh.js';
import { transfer } from './devices/transfer.js';
import { type Scheme, schemes } from './storage/location.js';
import { storeScheme } from './stores/settings.js';
import { deviceSupport } from './tree/sharded.js';

deviceSupport.provide({
  isInUse: () => knownDevices.size > 0,
  layoutOf: (place) =>
    place instanceof Device ? shardingOn(place) : place instanceof Sharding ? place : undefined,
  allocate: allocateOnDevices,
  transfer,
  warnThatPinningWasRefused,
});

parsers.provide(lazily(() => import('./parsers/recognise.js')));

const http = lazily(() => import('./http/connect.js'));
const web: Scheme = { connect: async (source) => (await http()).connectRemote(source) };

schemes.provide(
  new Map([
    ['s3', storeScheme('s3', 'configureS3()')],
    ['gs', storeScheme('gs', 'configureGcs()')],
    ['az', storeScheme('az', 'configureAzure()')],
    ['http', web],
    ['https', web],
    ['hf', web],
  ]),
);
