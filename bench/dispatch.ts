import { cpuDevices, devicePut, dispose, Mesh, runOn } from '../lib/index.js';
import { median, type Scenario, timed } from './contender.js';
import { milliseconds, ratio } from './report.js';

/** Times two different programs, both on one device and each on its own. */
export const dispatch: Scenario = async ({ runs }) => {
  const [first, second] = cpuDevices(2);
  const programs = new URL('dispatch-programs.js', import.meta.url);
  const data = await devicePut(
    new Float32Array(1 << 16),
    new Mesh([first, second], { data: 2 }).sharding(),
  );
  const passes = 3000;
  const times: [number[], number[]] = [[], []];
  for (let round = 0; round <= runs; round++) {
    for (const [i, other] of [first, second].entries()) {
      const [ms] = await timed(() =>
        Promise.all([
          runOn(first, programs, 'decay', data, passes),
          runOn(other, programs, 'reflect', data, passes),
        ]),
      );
      if (round > 0) times[i].push(ms); // The first round starts the workers.
    }
  }
  dispose(data);
  const [oneDeviceMs, twoDevicesMs] = times.map(median);
  return {
    figures: { oneDeviceMs, twoDevicesMs },
    summary: `two programs take ${milliseconds(oneDeviceMs)} on one device and ${milliseconds(twoDevicesMs)} on two (${ratio(twoDevicesMs, oneDeviceMs)}).`,
  };
};
